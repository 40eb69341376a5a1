# SPDX-License-Identifier: Apache-2.0
"""The kernels build for each supported GPU, and never in the middle of a request."""

from dataclasses import replace

import pytest
import torch
import triton

from tests.targets import build_kernels
from vllm.model_executor.layers.fused_moe.dispatch.gemv import ID_DTYPES, MAX_TOKENS
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm_overlay.suites.moe_dispatch.inputs import make_batch, make_weights
from vllm_overlay.suites.moe_dispatch.layer import make_layer


@pytest.mark.gpu
def test_requests_compile_nothing_after_the_warm_up(monkeypatch):
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime,
        "jit_post_compile_hook",
        lambda **details: compiled.append(details["fn"].name),
    )
    # No other test has this shape, so its kernels are not yet in memory.
    weights = make_weights(MoEShape(24, 256, 1024, 6), "cuda")
    registry = JitWarmupRegistry(None)
    with registry.activate():
        layer = make_layer(weights, "gemv")
    registry.warmup()
    assert set(compiled) == {"moe_gemv_gate_up", "moe_gemv_down"}

    compiled.clear()
    for num_tokens in range(1, MAX_TOKENS + 1):
        batch = make_batch(weights, num_tokens)
        for dtype in ID_DTYPES:
            layer(replace(batch, topk_ids=batch.topk_ids.to(dtype)))
    torch.cuda.synchronize()
    assert layer.gemv_calls == MAX_TOKENS * len(ID_DTYPES)
    assert compiled == []


def test_kernels_build_for_each_architecture_without_spills():
    output = build_kernels(__file__)
    builds = [line for line in output if line.startswith("sm_")]
    assert {line.split()[0] for line in builds} == {"sm_89", "sm_90", "sm_100"}
    assert [line for line in builds if not line.endswith(" STACK:0")] == []
