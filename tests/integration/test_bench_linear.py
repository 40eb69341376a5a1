# SPDX-License-Identifier: Apache-2.0
"""`bench linear`, which also checks each kernel on layers that vLLM has loaded."""

import sys

import pytest

from tests.marks import needs_patch
from tests.sandbox import run
from vllm_overlay.core import launch
from vllm_overlay.harness import results
from vllm_overlay.suites.linear_gemv import bench


def test_the_table_has_a_line_for_each_layer():
    rows = [
        results.Row(
            "linear",
            {"model": "a", "shape": shape, "m": m},
            "GPU",
            9,
            m,
            {"floor_us": 1},
        )
        for shape in ("wide", "narrow")
        for m in (1, 2)
    ]
    *_, wide, narrow = bench.describe(rows).splitlines()
    assert wide.split("|")[2:6] == [" wide   ", " 1     ", " 9.0 → 1.0 ", " 9.0 → 2.0 "]
    assert "narrow" in narrow


@pytest.mark.gpu
@needs_patch("linear-gemv")
def test_both_formats_pass_their_check_on_the_card(tmp_path):
    command = ("-m", "vllm_overlay", "bench", "linear", "--model", "qwen3.5-35b")
    run(
        sys.executable,
        *command,
        "--json",
        tmp_path / "rows.json",
        env=launch.environment(),
    )
    rows = results.load(tmp_path / "rows.json")
    assert {row.case["shape"].split()[0] for row in rows} == {"bf16", "fp8-block"}
    assert all(min(row.stock_us, row.overlay_us) > 0 for row in rows)
