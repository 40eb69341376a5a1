# SPDX-License-Identifier: Apache-2.0
"""Each route selects what an FP32 reference does, through `sparse_attn_indexer`."""

import math

import pytest
import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer import fused, hooks
from vllm.model_executor.layers import sparse_attn_indexer
from vllm_overlay.harness.timing import capture
from vllm_overlay.suites.dsv4_indexer.step import ROUNDING, Step, causal


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 8, 9])
def test_causal_rows_across_a_page_edge(run, device, rows):
    run(Step([causal(577, rows, 1), causal(642, rows, 1)], device, tokens_per_key=1))


@pytest.mark.parametrize(("rows", "top_k"), [(1, 2048), (2, 512), (3, 512), (8, 512)])
def test_the_32_heads_of_glm5(run, device, rows, top_k):
    lengths = [causal(top_k + 130, rows, 1), [0] * rows, causal(top_k + 65, rows, 1)]
    run(Step(lengths, device, top_k, tokens_per_key=1, heads=32))


@pytest.mark.parametrize("rows", [1, 2, 6])
def test_the_half_pages_of_v41(cuda_source, device, rows):
    """No block past a request's last is read, also in the middle of a page."""
    lengths = [causal(2 * keys, rows, 2) for keys in (608, 609, 640, 641, 1100)]
    step = Step(lengths, device, tokens_per_key=2, heads=32, block_keys=32)
    step.tables[step.tables == 0] = 1 << 30
    before = hooks.calls["fused"]
    step("fused")
    assert hooks.calls["fused"] == before + 1
    assert step.error() < ROUNDING


@pytest.mark.parametrize("backend", ["fused", "tiled"])
def test_triton_leaves_half_pages_to_stock(device, monkeypatch, log, backend):
    def stock(*_, **__):
        raise LookupError

    monkeypatch.setattr(fused, "cuda_kernels", lambda *_: None)
    monkeypatch.setattr(sparse_attn_indexer, "fp8_fp4_paged_mqa_logits", stock)
    with pytest.raises(LookupError):
        Step([[600]], device, heads=32, block_keys=32)(backend)
    assert "CUDA kernels read blocks of 32 keys" in log.text


def test_lengths_on_page_and_tile_edges(run, device):
    run(Step([[n] for n in (511, 512, 513, 528, 529, 576, 1023, 1025, 2049)], device))


def test_short_and_padded_rows_among_long_ones(run, device):
    lengths = [[0, 1], [700, 701], [-1, -1], [512, 513], [100, 100], [0, 0]]
    assert run(Step(lengths, device))[4].eq(-1).all()


def test_lengths_that_are_all_zero(run, device):
    assert run(Step([[0] * 6] * 2, device, max_keys=4096)).eq(-1).all()


def test_a_row_that_is_selected_by_tiles(run, device):
    run(Step([[12400]], device, max_keys=13000))


@pytest.mark.parametrize("top_k", [1024, 2048])
def test_the_top_k_of_v4_pro_and_v32(run, device, top_k):
    run(Step([causal(top_k + 70, 2, 1)], device, top_k, tokens_per_key=1))


@pytest.mark.parametrize("sign", [-1, 0])
def test_weights_that_are_all_negative_or_zero(run, device, sign):
    step = Step([[900, 901]], device)
    step.weights.abs_().mul_(sign)
    run(step)


def test_many_equal_scores(run, device):
    step = Step([[1280]], device)
    step.values.view(torch.uint8)[1:] = step.values.view(torch.uint8)[1, :3].repeat(
        22, 1
    )[:64]
    step.scales[1:] = 1
    assert len(step.scores(0).round(decimals=2).unique()) == 3
    run(step)


def test_blocks_past_two_gib(run, device):
    step = Step([[1100]], device, block_stride=1 << 27)
    assert int(step.tables.max()) * step.cache.stride(0) > 2**31
    run(step)


def test_more_requests_than_one_launch_takes(run, device):
    lengths = [[3]] * 260
    lengths[40] = lengths[259] = [600]
    run(Step(lengths, device))


def test_rows_of_unequal_requests_do_not_share_pages(run, device):
    step = Step([[600]] * 6, device)
    metadata = step.metadata[0]
    metadata.num_decodes, metadata.decode.write_max_decode_len = 2, 3
    metadata.decode.decode_is_uniform = False
    run(step)


def test_triton_serves_the_fused_route_if_nvrtc_fails(gpu, monkeypatch, log):
    def no_nvrtc(_):
        raise ImportError("no NVRTC")

    gpu(9, 0)
    monkeypatch.setattr(fused.Scorer, "program", no_nvrtc)
    assert fused.cuda_kernels.__wrapped__(512, 1, 64) is None
    assert "Triton kernels, because the CUDA ones do not build" in log.text


def test_the_oracle_notices_one_wrong_key(device):
    step = Step([[900]], device)
    order = step.scores(0).argsort(descending=True)
    step.indices[0] = order[:512]
    assert step.error() == 0
    step.indices[0, 511] = order[520]
    assert step.error() > ROUNDING
    step.indices[0, 511] = order[0]
    assert step.error() == math.inf


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 6])
def test_a_graph_captured_on_zeros_replays_at_any_length(run, rows):
    tokens = (1 << 20, 287077, 131072)
    step = Step([causal(count, rows) for count in tokens], "cuda")
    longest = step.lengths.clone()
    step.lengths.zero_()
    graph, _ = capture([lambda: step(run.backend)])
    for limit in (1 << 18, 300, 8192, 8193, 32769, 65537, 131073, 1 << 18):
        step.lengths.copy_(longest.clamp(max=limit))
        eager = run(step).clone()
        step.indices.fill_(-2)
        graph.replay()
        assert torch.equal(step.indices, eager)


@pytest.mark.gpu
def test_stock_is_as_far_from_fp32_as_the_fused_route():
    step = Step([causal(287077, 6)] * 4, "cuda")
    stock = step("upstream").sort().values
    print(f"stock's distance from FP32: {step.error():.1e}")
    assert step.error() < ROUNDING
    chosen = step("fused").sort().values
    print(f"the fused route's: {step.error():.1e}")
    assert step.error() < ROUNDING
    for ours, theirs in zip(chosen, stock, strict=True):
        assert torch.isin(ours, theirs).float().mean() > 0.99
