# SPDX-License-Identifier: Apache-2.0
"""`bench linear`, which also checks each kernel on layers that vLLM has loaded."""

import sys

import pytest

from tests.marks import needs_patch
from tests.sandbox import run
from vllm_overlay.core import launch
from vllm_overlay.harness import results

FORMATS = {
    "qwen3.5-35b": "fp8-block",
    "qwen3-30b-fp8-channel": "fp8-channel",
    "qwen3-30b-int4-g32": "int4",
    "qwen3-30b-nvfp4": "nvfp4",
}


@pytest.mark.gpu
@needs_patch("linear-gemv")
@pytest.mark.parametrize("model", FORMATS)
def test_each_format_passes_its_check_on_the_card(tmp_path, model):
    command = ("-m", "vllm_overlay", "bench", "linear", "--model", model)
    run(
        sys.executable,
        *command,
        "--json",
        tmp_path / "rows.json",
        env=launch.environment(),
    )
    rows = results.load(tmp_path / "rows.json")
    assert {row.case["shape"].split()[0] for row in rows} == {"bf16", FORMATS[model]}
    assert all(min(row.stock_us, row.overlay_us) > 0 for row in rows)
