# SPDX-License-Identifier: Apache-2.0
"""Which calls take DeepGEMM, and that they are DeepGEMM's."""

import os
import sys
from pathlib import Path

import pytest
import torch
import triton
from torch.profiler import ProfilerActivity, profile

from tests.sandbox import run
from vllm.model_executor.layers.fused_moe.deep_gemm_utils import (
    compute_aligned_M_and_alignment,
)
from vllm.model_executor.layers.fused_moe.dispatch.deep_gemm import warm_up_sizes
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used, is_deep_gemm_supported
from vllm.v1.worker import workspace
from vllm_overlay.harness.timing import capture
from vllm_overlay.suites.moe_dispatch.inputs import (
    ROUTES,
    SHAPES,
    make_batch,
    make_weights,
)
from vllm_overlay.suites.moe_dispatch.layer import make_layer
from vllm_overlay.suites.moe_dispatch.oracle import (
    as_accurate,
    reference,
    relative_error,
)

HOPPER = current_platform.is_cuda() and current_platform.is_device_capability(90)


def needs_deep_gemm(test):
    absent = not (HOPPER and is_deep_gemm_supported())
    return pytest.mark.gpu(pytest.mark.skipif(absent, reason="needs DeepGEMM")(test))


def launches(call):
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        call()
        torch.cuda.synchronize()
    names = [event.name for event in recorded.events()]
    return [sum(part in name for name in names) for part in ("fp8_gemm", "fused_moe")]


@needs_deep_gemm
@pytest.mark.parametrize("clamp", [None, 1.0])
def test_it_equals_deep_gemm_experts_on_the_same_weights(weights, clamp):
    assert is_deep_gemm_e8m0_used() == (os.getenv("VLLM_USE_DEEP_GEMM_E8M0") != "0")
    tensors = [weights.w1, weights.w1_scale, weights.w2, weights.w2_scale]
    before = [tensor.clone().view(torch.uint8) for tensor in tensors]
    stock = make_layer(weights, "upstream", clamp=clamp)
    direct = make_layer(weights, "upstream", clamp=clamp, experts=DeepGemmExperts)
    memory = torch.cuda.memory_allocated()
    layer = make_layer(weights, "deepgemm", clamp=clamp)
    assert torch.cuda.memory_allocated() == memory

    for num_tokens, route in zip((1, 300, 1000), ROUTES, strict=True):
        batch = make_batch(weights, num_tokens, route)
        assert torch.equal(layer(batch), direct(batch))
    # N is 128, where upstream's wrapper would have run Triton.
    assert launches(lambda: layer(batch)) == [2, 0]
    assert launches(lambda: stock(batch)) == [0, 2]
    expected = reference(weights, batch, clamp)
    assert as_accurate(*(relative_error(x(batch), expected) for x in (layer, stock)))
    for tensor, original in zip(tensors, before, strict=True):
        assert torch.equal(tensor.view(torch.uint8), original)


@needs_deep_gemm
def test_the_same_holds_without_e8m0():
    # A process of its own, because vLLM reads the variable once.
    env = dict(os.environ, VLLM_USE_DEEP_GEMM_E8M0="0")
    done = run(sys.executable, "-m", "pytest", __file__, "-k", "equals", env=env)
    assert "2 passed" in done.stdout


@needs_deep_gemm
def test_auto_goes_three_ways_and_never_captures_deep_gemm(weights, calibrate, log):
    calibrate(2, 2, deepgemm=range(200, 301))
    layer, stock = make_layer(weights), make_layer(weights, "upstream")
    assert "DeepGEMM in eager calls from M=200 to M=300" in log.text
    for num_tokens, calls in (
        (2, (1, 0)),
        (199, (1, 0)),
        (200, (1, 1)),
        (300, (1, 2)),
        (301, (1, 2)),
    ):
        layer(make_batch(weights, num_tokens))
        assert (layer.gemv_calls, layer.deep_gemm_calls) == calls

    batch = make_batch(weights, 256)
    graph, (output,) = capture([lambda: layer(batch)])
    assert layer.deep_gemm_calls == 3  # The eager call before the capture.
    assert launches(graph.replay) == [0, 2]
    assert torch.equal(output, stock(batch))


@needs_deep_gemm
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        # DeepGEMM's padding needs more than stock does in the profile run.
        (MoEShape(64, 128, 256, 2), range(200, 1001)),
        # Stock needs more under capture than DeepGEMM does in the profile run.
        (MoEShape(2, 128, 256, 2), range(200, 4097)),
    ],
    ids=str,
)
def test_after_the_profile_run_nothing_grows_or_compiles(
    shape, sizes, calibrate, monkeypatch
):
    monkeypatch.delenv("VLLM_DEEP_GEMM_WARMUP", raising=False)
    calibrate(0, 0, shape, sizes)
    weights = make_weights(shape, "cuda")
    layer, largest = make_layer(weights), make_batch(weights, 1200)
    manager = workspace.WorkspaceManager(weights.w1.device)
    monkeypatch.setattr(workspace, "_manager", manager)
    layer(largest)
    manager.lock()

    def mapped():
        """DeepGEMM keeps each kernel that it has built in a directory of its own."""
        return set(Path(os.environ["DG_JIT_CACHE_DIR"]).rglob("*.cubin"))

    compiled, built = [], mapped()
    with monkeypatch.context() as patch:
        hook = lambda **details: compiled.append(details["fn"].name)  # noqa: E731
        patch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
        for num_tokens in range(200, min(sizes.stop, 1201)):
            layer(make_batch(weights, num_tokens))
    assert layer.deep_gemm_calls > 800
    assert compiled == []
    assert mapped() == built != set()
    capture([lambda: layer(largest)])


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("sizes", [range(1, 700), range(2048, 4097)], ids=str)
def test_the_warm_up_reaches_every_specialisation(shape, sizes):
    def kinds(m):
        routes = m * shape.top_k
        rows = compute_aligned_M_and_alignment(m, shape.top_k, shape.experts, 128, None)
        block = triton.next_power_of_2(min(routes, 1024))
        return {rows, (m == 1, m % 16 == 0, routes % 16 == 0, block)}

    chosen = list(warm_up_sizes(shape, sizes))
    assert set().union(*map(kinds, chosen)) == set().union(*map(kinds, sizes))
    assert len(chosen) < len(sizes) / 2


@pytest.mark.parametrize(
    ("options", "variables", "reason"),
    [
        ({"dtype": torch.float16}, {}, "only BF16"),
        ({"moe_options": {"swiglu_limit": 7.0}}, {}, "miss the SwiGLU clamp"),
        ({}, {"VLLM_MOE_USE_DEEP_GEMM": "0"}, "VLLM_MOE_USE_DEEP_GEMM is 0"),
        ({"quant_options": {"block_shape": [64, 64]}}, {}, "block shape"),
    ],
)
def test_forcing_does_not_skip_the_checks(
    weights, log, monkeypatch, options, variables, reason
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert make_layer(weights, "deepgemm", **options).kernel.dispatch_plan is None
    assert reason in log.text.partition("stock, because")[2]


@pytest.mark.skipif(HOPPER, reason="needs a device that is not Hopper")
def test_a_table_keeps_its_gemv_where_deep_gemm_cannot_run(weights, calibrate, log):
    calibrate(2, 2, deepgemm=range(3, 9))
    layer = make_layer(weights)
    assert layer.kernel.dispatch_plan.deep_gemm is None
    assert layer.kernel.dispatch_plan.window.captured == 2
    assert "no DeepGEMM, because it takes the checkpoint's scales only on" in log.text
