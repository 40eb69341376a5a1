# SPDX-License-Identifier: Apache-2.0
"""Which route a call takes, and what it tells the log."""

import pytest
import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer import hooks, layer, route
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import Size
from vllm.model_executor.layers import sparse_attn_indexer
from vllm_overlay.suites.dsv4_indexer.step import Step

SIZE = Size(requests=1, rows=6, keys=32768, top_k=512)


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ((9, 0), "fused"),
        ((9, 0, False), "tiled"),
        ((8, 0), "tiled"),
        ((8, 9), "tiled"),
        ((10, 0), "upstream"),
        ((12, 0), "upstream"),
    ],
)
def test_auto_follows_the_gpu(gpu, card, expected):
    gpu(*card)
    assert route.choose_route(SIZE).name == expected


@pytest.mark.parametrize("backend", ["fused", "tiled"])
@pytest.mark.parametrize(
    ("card", "size", "reason"),
    [
        ((10, 0), SIZE, "MX scales"),
        ((9, 0), Size(1, 1, 4096, 512, 16), "heads are not"),
        ((9, 0), Size(1, 1, 4096, 256), "top-k is not"),
        ((9, 0), Size(1, 1, 262145, 512), "more than 262144"),
    ],
)
def test_forcing_does_not_skip_the_checks(
    gpu, monkeypatch, backend, card, size, reason
):
    gpu(*card)
    monkeypatch.setenv("VLLM_OVERLAY_INDEXER_BACKEND", backend)
    chosen = route.choose_route(size)
    assert chosen.name == "upstream"
    assert reason in chosen.reason


class ReachedStockError(Exception):
    pass


def widen_indices(step):
    step.layer.topk_indices_buffer = step.indices.repeat(1, 2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda s: setattr(s, "queries", s.queries[:, :16]), "32 or 64 heads"),
        (lambda s: setattr(s, "weights", s.weights.bfloat16()), "not FP32"),
        (lambda s: setattr(s, "weights", s.weights.T.contiguous().T), "contiguous"),
        (lambda s: setattr(s.layer.k_cache, "kv_cache", s.cache[:, :16]), "blocks of"),
        (lambda s: setattr(s.metadata[0].decode, "requires_padding", True), "padded"),
        (lambda s: setattr(s.layer, "topk_backend", "torch"), "top-k backend"),
        (lambda s: setattr(s.layer, "dcp_world_size", 2), "context parallelism"),
        (lambda s: setattr(s.layer, "logits_dtype", torch.bfloat16), "BF16 scores"),
        (widen_indices, "as wide as"),
    ],
)
def test_what_the_routes_do_not_know_goes_to_stock(
    device, monkeypatch, log, change, reason
):
    def stock(*_):
        raise ReachedStockError

    monkeypatch.setattr(sparse_attn_indexer, "kv_cache_as_quant_view", stock)
    step = Step([[600], [600]], device)
    change(step)
    for _ in range(2):
        with pytest.raises(ReachedStockError):
            step("fused")
    assert log.text.count(reason) == 1
    assert step.indices.eq(-2).all()


def test_rows_after_the_decodes_are_still_cleared(device):
    step = Step([[600], [600], [600]], device)
    metadata = step.metadata[0]
    metadata.num_decodes = metadata.num_decode_tokens = 2
    decode = metadata.decode
    decode.seq_lens, decode.block_table = decode.seq_lens[:2], decode.block_table[:2]
    step.layer.skip_topk_buffer_clear = False
    indices = step("fused")
    assert indices[:2].ge(0).all()
    assert indices[2].eq(-1).all()


@pytest.mark.parametrize(
    ("captured", "bound", "uniform_graphs", "size"),
    [
        (False, None, False, Size(1, 3, 700, 512)),
        (True, None, True, Size(1, 3, 4096, 512)),
        (True, 4096, True, Size(1, 3, 1024, 512)),
        (True, None, False, Size(3, 1, 4096, 512)),
    ],
)
def test_a_graph_is_sized_for_all_that_it_may_replay(
    device, monkeypatch, captured, bound, uniform_graphs, size
):
    step = Step([[700] * 3], device, max_keys=4096)
    step.metadata[0].max_seq_len, step.metadata[0].context_bound = 2800, bound
    step.layer.k_cache.decode_indexer = hooks.LayerInfo(512, 4, uniform_graphs)
    seen = []
    monkeypatch.setattr(hooks, "_capturing", lambda _: captured)
    monkeypatch.setattr(
        layer,
        "choose_route",
        lambda size, *rest: seen.append(size) or route.choose_route(size, *rest),
    )
    step("fused")
    assert seen == [size]
