# SPDX-License-Identifier: Apache-2.0
"""A prefill does stock's work, and little more Python. Served times are too noisy."""

import re

import pytest

from tests.marks import needs_patch
from tests.targets import on_absent_hopper
from vllm_overlay.harness import models
from vllm_overlay.harness.server import ARMS
from vllm_overlay.suites.deepseek_v4 import model as deepseek_v4

LAYERS = 4


def qwen3_5(directory):
    sizes = {"vocab_size": 320, "num_hidden_layers": LAYERS, "num_experts": 16}
    models.write_config(directory, models.DIMENSIONS["qwen3.5-35b"] | sizes)
    return {"gdn_prefill_backend": "triton"}


def v4(directory):
    deepseek_v4.write_config(directory, (0, 4, 128, 4))
    return {"kv_cache_dtype": "fp8", "max_model_len": 4096}


@pytest.mark.full
@needs_patch("linear-gemv")
@pytest.mark.parametrize(("write", "most_calls"), [(qwen3_5, 30), (v4, 65)])
def test_it_launches_what_stock_does(tmp_path, write, most_calls):
    """The added calls are a layer's, built-in functions included."""
    options = write(tmp_path)
    stock, ours = (
        on_absent_hopper("prefill", tmp_path, variables, options)
        for variables in ARMS.values()
    )
    for path in ("moe-dispatch", "linear-gemv", "step-graphs"):
        assert re.search(f"  {path} +on ", ours["log"])
    assert any(each.startswith("fused_moe_kernel") for each in stock["work"])
    assert ours["work"] == stock["work"]
    added = (ours["calls a step"] - stock["calls a step"]) / LAYERS
    print(f"{len(ours['work'])} operators and launches; {added:.0f} more calls a layer")
    assert 0 < added <= most_calls
