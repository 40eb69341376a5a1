# SPDX-License-Identifier: Apache-2.0
"""What the GEMV computes, called through `FusedMoEKernel.apply`."""

from dataclasses import replace

import pytest
import torch

from tests.marks import full
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm_overlay.harness.timing import capture
from vllm_overlay.suites.moe_dispatch.inputs import (
    MORE_SHAPES,
    ROUTES,
    SHAPES,
    make_batch,
    make_weights,
)
from vllm_overlay.suites.moe_dispatch.layer import make_layer
from vllm_overlay.suites.moe_dispatch.oracle import (
    MAX_ERROR,
    accurate,
    reference,
    relative_error,
)

DTYPES = [torch.bfloat16, torch.float16]


def gemv(weights, batch, clamp=None):
    layer = make_layer(weights, "gemv", batch.hidden_states.dtype, clamp)
    output = layer(batch)
    assert layer.gemv_calls == 1
    return output


def error(weights, batch, clamp=None):
    return relative_error(gemv(weights, batch, clamp), reference(weights, batch, clamp))


def assert_as_accurate_as_stock(weights, batch, clamp=None):
    stock = make_layer(weights, "upstream", batch.hidden_states.dtype, clamp)(batch)
    stock_error = relative_error(stock, reference(weights, batch, clamp))
    assert stock_error < 0.1  # The oracle describes the layer that vLLM computes.
    assert accurate(error(weights, batch, clamp), stock_error)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("clamp", [None, 0.5])
def test_is_as_accurate_as_stock(weights, dtype, clamp):
    assert_as_accurate_as_stock(weights, make_batch(weights, 2, dtype=dtype), clamp)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES | MORE_SHAPES)
def test_is_as_accurate_as_stock_on_real_shapes(name):
    weights = make_weights((SHAPES | MORE_SHAPES)[name], "cuda")
    for num_tokens, dtype, clamp in (
        (1, torch.bfloat16, None),
        (1, torch.float16, 1.0),
        (3, torch.bfloat16, 10.0),
        (16, torch.bfloat16, None),
    ):
        batch = make_batch(weights, num_tokens, dtype=dtype)
        assert_as_accurate_as_stock(weights, batch, clamp)


@pytest.mark.parametrize(
    ("shape", "num_tokens"),
    [
        (MoEShape(5, 384, 384, 3), 1),  # No size is a power of two.
        full(MoEShape(4, 768, 128, 3), 2),  # Down takes several steps, with no preload.
        (MoEShape(2, 128, 2176, 1), 1),  # Gate-up takes several steps.
    ],
    ids=str,
)
def test_covers_ragged_tiles(device, shape, num_tokens):
    weights = make_weights(shape, device)
    assert error(weights, make_batch(weights, num_tokens)) < MAX_ERROR


def test_padded_rows_are_zero_and_leave_real_rows_alone(weights):
    batch = make_batch(weights, 3)
    clean = gemv(weights, batch)
    batch.hidden_states[1:] = batch.topk_weights[1:] = torch.nan
    batch.topk_ids[1] = -1
    batch.topk_ids[2] = 0  # What top-k makes of a row of NaN.
    output = gemv(weights, batch)
    assert torch.equal(output[0], clean[0])
    assert not output[1].any()
    assert output[2].isnan().all()


def test_sums_duplicate_ids_and_skips_unrouted_slots(weights):
    batch = make_batch(weights, 2)
    batch.topk_ids[0] = 5
    batch.topk_ids[1, 0] = -1
    batch = replace(batch, topk_ids=batch.topk_ids.long())
    assert error(weights, batch) < MAX_ERROR


@pytest.mark.parametrize("scale", ["w1_scale", "w2_scale"])
def test_keeps_tiny_scales(weights, scale):
    tiny = getattr(weights, scale).clone()
    # For w1, the up half alone: with both tiny, the product underflows even FP32.
    tiny[:, -1 if scale == "w1_scale" else 0 :] = 1e-23
    weights = replace(weights, **{scale: tiny})
    assert error(weights, make_batch(weights, 1)) < MAX_ERROR


@pytest.mark.parametrize("magnitude", [1e-12, 1e8])
def test_takes_activations_outside_the_range_of_fp16(weights, magnitude):
    batch = make_batch(weights, 1)
    batch.hidden_states.mul_(magnitude)
    assert error(weights, batch) < MAX_ERROR


def test_the_largest_weights_do_not_overflow(weights):
    full = {name: torch.full_like(getattr(weights, name), 448) for name in ("w1", "w2")}
    weights = replace(weights, **full)
    batch = make_batch(weights, 1)
    batch.hidden_states.fill_(1.99)
    assert error(weights, batch) < MAX_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("num_tokens", [1, 4])
def test_graph_replays_equal_eager_bitwise(name, num_tokens):
    weights = make_weights(SHAPES[name], "cuda")
    layer, static = make_layer(weights, "gemv"), make_batch(weights, num_tokens)
    graph, (output,) = capture([lambda: layer(static)])
    assert layer.gemv_calls == 2
    for route in ROUTES:
        for seed in range(8):
            batch = make_batch(weights, num_tokens, route, seed=seed)
            for field, tensor in vars(batch).items():
                getattr(static, field).copy_(tensor)
            output.fill_(torch.nan)
            graph.replay()
            assert torch.equal(output, layer(batch))


@pytest.mark.gpu
def test_chained_calls_on_two_streams_do_not_race():
    weights = make_weights(SHAPES["qwen3-30b"], "cuda")
    layer = make_layer(weights, "gemv")
    batches = [make_batch(weights, 1, seed=seed) for seed in range(2)]

    def chain(batch, pause):
        """Each call reads the one before it, as early launch must allow."""
        for _ in range(3):
            batch = replace(batch, hidden_states=layer(batch))
            pause()
        return batch.hidden_states

    expected = [chain(batch, torch.cuda.synchronize) for batch in batches]
    assert all(each.any() for each in expected)
    side = torch.cuda.Stream()

    def both():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first = chain(batches[0], lambda: None)
        second = chain(batches[1], lambda: None)
        torch.cuda.current_stream().wait_stream(side)
        return first, second

    graph, (outputs,) = capture([both])
    for _ in range(200):
        graph.replay()
        assert all(map(torch.equal, outputs, expected))
