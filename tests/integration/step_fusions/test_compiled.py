# SPDX-License-Identifier: Apache-2.0
"""vLLM's own compiler, with our pass. With no GPU, Inductor compiles for the CPU."""

import json
import re
import sys

import pytest

from tests.integration.moe_block.loading import HAS_CARD, run_module
from tests.integration.step_fusions.compiled import CASES
from tests.marks import full, needs_patch
from tests.sandbox import run
from tests.targets import absent_card_environment
from vllm_overlay.core import launch

pytestmark = needs_patch("step-fusions")


@pytest.mark.parametrize(
    "names", [["qwen3"], full([*CASES][1:])], ids=["qwen3", "others"]
)
def test_small_steps_run_our_operators_and_larger_ones_do_not(tmp_path, names):
    module, file = "tests.integration.step_fusions.compiled", tmp_path / "out.json"
    # No pass would run on a graph that an earlier run left in torch's cache.
    run_module(module, file, *names, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    for name, result in json.loads(file.read_text()).items():
        assert result.pop("ranges")[0] == 64
        assert result.pop("marks")
        for tokens, (error, calls, overlapping) in result.items():
            assert overlapping == (HAS_CARD and int(tokens) <= 64), name
            assert calls == (CASES[name][2] if int(tokens) <= 64 else {}), name
            assert error < (0.06 if "fp8" in name else 0.02), name


@pytest.mark.parametrize("card", ["H200", full("A100")])
def test_inductors_own_kernels_wait_first_and_read_a_row_once(tmp_path, card):
    module, file = "tests.integration.step_fusions.generated", tmp_path / "out.json"
    run(sys.executable, "-m", module, file, card, env=absent_card_environment())
    ours, stock = json.loads(file.read_text()).values()
    assert "gdc_" not in stock and "'launch_pdl': True" not in stock
    assert "for r0_offset in" in stock and "for r0_offset in" not in ours
    starts = re.findall(r"def triton_.*\n((?: +tl.extra.cuda.gdc_.*\n)*)", ours)
    calls = [re.findall(r"gdc_(\w+)", each) for each in starts]
    both = ["wait", "launch_dependents"]
    assert calls == ([both, ["wait"], both] if card == "H200" else [[]] * 3)
    assert ours.count("'launch_pdl': True") == sum(map(bool, calls))


def test_a_worker_knows_the_operators_before_it_loads_a_cached_graph():
    """No pass runs then."""
    code = "import torch, vllm.v1.worker.gpu_worker; torch.ops.vllm.step_rope.default"
    run(sys.executable, "-c", code, env=launch.environment())
