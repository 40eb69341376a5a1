# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer import hooks
from vllm.model_executor.kernels.attention.dsa.decode_indexer.eligibility import (
    NOT_PLAIN,
    why_not_layout,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.route import (
    Route,
    choose_route,
)
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.overlay.paths.dsv4_indexer import PATH
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, foresee, from_decisions

_FIRST_START = "the first start will time it, and use it where it is faster"


def outlook(runner: GPUModelRunner) -> Outlook:
    timed = [own.kind.info for own, will_be in foresee(PATH, runner).items() if will_be]
    for indexer in runner.get_model().modules():
        if layer := getattr(indexer, "indexer_op", None):
            hooks.report(_route(runner, layer, timed))
    if not PATH.decisions:
        return from_decisions(PATH)
    config = runner.model_config.hf_text_config
    return from_decisions(
        PATH,
        indexer=f"{config.index_n_heads}x{config.index_topk}",
        speculates=str(runner.decode_query_len > 1),
    )


def _route(
    runner: GPUModelRunner, layer: SparseAttnIndexer, timed: list[object]
) -> Route:
    """For one request of the greatest length, as in a decode graph."""
    info = getattr(getattr(layer, "k_cache", None), "decode_indexer", None)
    if info is None or (info.deep_gemm and not hooks.calls_vllms_op(layer)):
        return Route("upstream", "the model has another kernel, or its keys are FP4")
    if info.deep_gemm and not hooks.is_plain(layer, runner.vllm_config):
        return Route("upstream", NOT_PLAIN)
    size = info.size(1, runner.decode_query_len, layer.max_model_len)
    if info in timed:
        route = choose_route(size, wins=True)
        if route.name == "fused":
            route = Route("fused", _FIRST_START)
    else:
        longest = layer.max_model_len * info.tokens_per_key
        route = info.route(size, longest)
    if route.name == "upstream":
        return route
    config = runner.model_config.hf_text_config
    weights = torch.empty(1, config.index_n_heads, dtype=torch.float32)
    queries = torch.empty(
        *weights.shape, config.index_head_dim, dtype=torch.float8_e4m3fn
    )
    reason = why_not_layout(layer.k_cache.kv_cache, queries, weights)
    return Route("upstream", reason) if reason else route
