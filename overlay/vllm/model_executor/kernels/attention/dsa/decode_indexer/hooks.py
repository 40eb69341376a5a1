# SPDX-License-Identifier: Apache-2.0
"""What `sparse_attn_indexer` calls: once as a layer is built, and then in each step."""

from typing import TYPE_CHECKING

import torch

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    HEADS,
    PAGE_KEYS,
    Batch,
    Size,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.eligibility import (
    NOT_PLAIN,
    why_not_tensors,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.fused import (
    can_run,
    run_fused,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layer import LayerInfo
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import new_scores
from vllm.model_executor.kernels.attention.dsa.decode_indexer.paged import score_paged
from vllm.model_executor.kernels.attention.dsa.decode_indexer.route import (
    HALF_PAGES,
    Route,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import select
from vllm.model_executor.kernels.attention.dsa.decode_indexer.tiled import score_tiled
from vllm.model_executor.kernels.attention.dsa.decode_indexer.warmup import warm_up
from vllm.overlay.paths.dsv4_indexer import PATH
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadata

if TYPE_CHECKING:
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer


_V41 = (
    "vllm.models.deepseek_v41.nvidia.specialized_decode.hopper.indexer"
    ".HopperSparseAttnIndexer"
)
# How many calls, eager or captured, each route has taken in this process.
calls = PATH.calls


def prepare_layer(
    layer: "SparseAttnIndexer", vllm_config: VllmConfig, deep_gemm: bool = True
) -> None:
    if layer.use_fp4_cache or layer.k_cache is None:
        return
    mode = vllm_config.compilation_config.cudagraph_mode
    text_config = getattr(vllm_config.model_config, "hf_text_config", None)
    layer.k_cache.decode_indexer = info = LayerInfo(
        layer.topk_tokens,
        layer.compress_ratio,
        uniform_graphs=mode is not None and mode.mixed_mode() != CUDAGraphMode.FULL,
        deep_gemm=deep_gemm,
        heads=getattr(text_config, "index_n_heads", HEADS),
        max_keys=layer.max_model_len if _may_calibrate(layer, vllm_config) else 0,
        block_keys=PAGE_KEYS // (layer.compress_ratio if _is_v41(layer) else 1),
    )
    if vllm_config.kernel_config.enable_jit_warmup:
        most_rows = 1 + vllm_config.num_speculative_tokens
        warm_up.register_warmup(info, most_rows, layer.max_model_len)


def _may_calibrate(layer: "SparseAttnIndexer", vllm_config: VllmConfig) -> bool:
    return calls_vllms_op(layer) and is_plain(layer, vllm_config)


def calls_vllms_op(layer: "SparseAttnIndexer") -> bool:
    """Other subclasses have kernels of their own, which calibration would not time."""
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer

    return type(layer) is SparseAttnIndexer or _is_v41(layer)


def _is_v41(layer: "SparseAttnIndexer") -> bool:
    """On Hopper its blocks have 64 tokens, however many of those make a key."""
    return f"{type(layer).__module__}.{type(layer).__name__}" == _V41


def is_plain(layer: "SparseAttnIndexer", vllm_config: VllmConfig) -> bool:
    """Whether its calls ask for FP32 scores and their top-k, and nothing else."""
    parallel = vllm_config.parallel_config
    return bool(
        parallel.prefill_context_parallel_size == 1
        and parallel.decode_context_parallel_size == 1
        and layer.candidate_blocks is None
        and (layer.topk_backend, layer.logits_dtype) == ("auto", torch.float32)
    )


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
    layer = context.no_compile_layers.get(name)
    info = getattr(layer, "decode_indexer", None) or LayerInfo()
    count = metadata.num_decode_tokens
    if metadata.decode is None or not count or info.is_baseline:
        return 0
    if not plain:
        reason: str | None = NOT_PLAIN
    else:
        reason = why_not_tensors(metadata, cache, queries, weights, indices, top_k)
    if reason:
        _note(Route("upstream", reason))
        return 0

    captured = _capturing(queries)
    table = _table_by_request(metadata, info.uniform_graphs or not captured)
    keys = min(max_keys, table.shape[1] * cache.shape[1])
    if tokens := _context_bound(metadata, captured):
        keys = min(keys, tokens // info.tokens_per_key)
    size = Size(
        len(table), count // len(table), keys, top_k, queries.shape[1], cache.shape[1]
    )
    # Not the actual lengths, or a graph and its warm-up could take different routes.
    route = info.route(size, getattr(metadata, "context_floor", 0))
    if route.name == "fused" and not can_run(size):
        route = Route("upstream", HALF_PAGES)
    _note(route)
    if route.name == "upstream":
        return 0

    lengths = metadata.decode.seq_lens.view(-1)
    batch = Batch(size, queries[:count], weights[:count], lengths, table, cache)
    if route.name == "fused":
        run_fused(batch, indices)
        return int(count)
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
