# SPDX-License-Identifier: Apache-2.0
"""vLLM's own compiler, with our pass. With no GPU, Inductor compiles for the CPU."""

import json
import sys

import pytest

from tests.integration.moe_block.loading import run_module
from tests.integration.step_fusions.compiled import CASES
from tests.marks import full, needs_patch
from tests.sandbox import run
from vllm_overlay.core import launch

pytestmark = needs_patch("step-fusions")


@pytest.mark.parametrize(
    "names", [["qwen3"], full([*CASES][1:])], ids=["qwen3", "others"]
)
def test_small_steps_run_our_operators_and_larger_ones_do_not(tmp_path, names):
    run_module("tests.integration.step_fusions.compiled", tmp_path / "out.json", *names)
    for name, result in json.loads((tmp_path / "out.json").read_text()).items():
        assert result.pop("ranges")[0] == 64
        for tokens, (error, calls) in result.items():
            assert calls == (CASES[name][2] if int(tokens) <= 64 else {}), name
            assert error < (0.06 if "fp8" in name else 0.02), name


def test_a_worker_knows_the_operators_before_it_loads_a_cached_graph():
    """No pass runs then."""
    code = "import torch, vllm.v1.worker.gpu_worker; torch.ops.vllm.step_rope.default"
    run(sys.executable, "-c", code, env=launch.environment())
