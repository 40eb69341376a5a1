# SPDX-License-Identifier: Apache-2.0
"""What `sparse_attn_indexer` calls: once as a layer is built, and then in each step."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    PAGE_KEYS,
    Batch,
    Size,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.eligibility import (
    NOT_PLAIN,
    why_not_tensors,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import new_scores
from vllm.model_executor.kernels.attention.dsa.decode_indexer.paged import score_paged
from vllm.model_executor.kernels.attention.dsa.decode_indexer.route import (
    Route,
    choose_route,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import select
from vllm.model_executor.kernels.attention.dsa.decode_indexer.tiled import score_tiled
from vllm.model_executor.kernels.attention.dsa.decode_indexer.warmup import warm_up
from vllm.overlay.paths.dsv4_indexer import PATH
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadata

if TYPE_CHECKING:
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer


# How many calls, eager or captured, each route has taken in this process.
calls = PATH.calls


@dataclass(frozen=True)
class LayerInfo:
    """What a call cannot tell from its arguments. The defaults assume nothing."""

    top_k: int = 0
    tokens_per_key: int = 1
    # Whether a graph replays only batches whose requests have as many rows as its own.
    uniform_graphs: bool = False
    # Whether the layer has stock's kernels to fall back on.
    deep_gemm: bool = True

    def graph_variant(self, requests: int, rows: int, tokens: int) -> Hashable:
        """Equal for two context bounds if their graphs would do the same work."""
        size = Size(requests, rows, tokens // self.tokens_per_key, self.top_k)
        route = choose_route(size, self.deep_gemm)
        return route.name, route.tiling


def prepare_layer(
    layer: "SparseAttnIndexer", vllm_config: VllmConfig, deep_gemm: bool = True
) -> None:
    if layer.use_fp4_cache or layer.k_cache is None:
        return
    mode = vllm_config.compilation_config.cudagraph_mode
    uniform = mode is not None and mode.mixed_mode() != CUDAGraphMode.FULL
    info = LayerInfo(layer.topk_tokens, layer.compress_ratio, uniform, deep_gemm)
    layer.k_cache.decode_indexer = info
    if vllm_config.kernel_config.enable_jit_warmup:
        most_rows = 1 + vllm_config.num_speculative_tokens
        warm_up.register_warmup(info.top_k, most_rows, layer.max_model_len, deep_gemm)


def index_decode_rows(
    name: str,
    cache: torch.Tensor,
    queries: torch.Tensor,
    weights: torch.Tensor,
    indices: torch.Tensor,
    top_k: int,
    max_keys: int,
    plain: bool,
) -> int:
    """Write the decode rows' top-k and return their number, or leave them to stock.

    `plain` says that the call asks for FP32 scores and their top-k, and nothing else.
    """
    context = get_forward_context()
    metadata: DeepseekV32IndexerMetadata = context.attn_metadata[name]
    if metadata.decode is None or not (count := metadata.num_decode_tokens):
        return 0
    if not plain:
        reason: str | None = NOT_PLAIN
    else:
        reason = why_not_tensors(metadata, cache, queries, weights, indices, top_k)
    if reason:
        _note(Route("upstream", reason))
        return 0

    layer = context.no_compile_layers.get(name)
    info = getattr(layer, "decode_indexer", None) or LayerInfo()
    captured = _capturing(queries)
    table = _table_by_request(metadata, info.uniform_graphs or not captured)
    keys = min(max_keys, table.shape[1] * PAGE_KEYS)
    if tokens := _context_bound(metadata, captured):
        keys = min(keys, tokens // info.tokens_per_key)
    size = Size(len(table), count // len(table), keys, top_k)
    route = choose_route(size, info.deep_gemm)
    _note(route)
    if route.name == "upstream":
        return 0

    lengths = metadata.decode.seq_lens.view(-1)
    batch = Batch(size, queries[:count], weights[:count], lengths, table, cache)
    scores = new_scores(batch)
    if route.tiling:
        score_tiled(batch, scores, route.tiling)
    else:
        score_paged(batch, scores)
    select(batch, scores, indices)
    return int(count)


def _capturing(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _table_by_request(
    metadata: DeepseekV32IndexerMetadata, may_share: bool
) -> torch.Tensor:
    """Undo the builder's flattening, which repeats a table for each of its rows."""
    decode = metadata.decode
    rows, table = decode.write_max_decode_len, decode.block_table
    flattened = rows > 1 and len(table) == metadata.num_decodes * rows
    return (
        table[::rows] if flattened and decode.decode_is_uniform and may_share else table
    )


def _context_bound(metadata: DeepseekV32IndexerMetadata, captured: bool) -> int | None:
    """In tokens. A graph outlives the lengths that it was captured with."""
    bound: int | None = getattr(metadata, "context_bound", None)
    return bound if bound or captured else metadata.max_seq_len


def _note(route: Route) -> None:
    if route.name == "upstream":
        calls[route.name] += 1
    else:
        PATH.count(route.name)
    report(route)


def report(route: Route) -> None:
    PATH.report(route.name, route.reason, on=route.name != "upstream")
