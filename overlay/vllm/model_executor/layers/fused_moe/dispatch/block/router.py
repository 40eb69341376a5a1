# SPDX-License-Identifier: Apache-2.0
"""Recognise a layer's router. vLLM keeps running the parts that are not known."""

from dataclasses import replace

import torch

import vllm.envs as envs
from vllm.model_executor.kernels.gemv.layouts import Unquantized
from vllm.model_executor.kernels.gemv.linear import linear_weights
from vllm.model_executor.kernels.gemv.matrix import Matrix
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import (
    Router,
    RouterKind,
    Scoring,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.source import GATE_ROWS
from vllm.model_executor.layers.fused_moe.dispatch.bypassed import why_not_plain
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import (
    FusedTopKBiasRouter,
)
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import (
    FusedTopKRouter,
)
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import (
    GroupedTopKRouter,
)
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.overlay.reasons import Unsupported, refuse_for, refuse_if

_SCORINGS = {
    "softmax": Scoring.SOFTMAX,
    "sigmoid": Scoring.SIGMOID,
    "sqrtsoftplus": Scoring.SQRT_SOFTPLUS,
}


def known_router(router: FusedMoERouter, given: RouterKind) -> Router:
    """`given` has the number of experts, top-k and the logits' dtype."""
    recorders = getattr(router, "capture_fn", None), router._routing_replay_out
    refuse_if(any(each is not None for each in recorders), "the routes are recorded")
    refuse_if(router.bias_vl is not None, "image tokens have their own bias")
    if type(router) not in (FusedTopKRouter, FusedTopKBiasRouter, GroupedTopKRouter):
        raise Unsupported(f"the router is a {type(router).__name__}")
    refuse_for(why_not_plain(router))
    refuse_if(router.top_k != given.top_k, "the router has its own top-k")
    scoring = _SCORINGS.get(router.scoring_func)
    biases = getattr(router, "e_score_correction_bias", None)
    if scoring is None or (scoring == Scoring.SOFTMAX and biases is not None):
        raise Unsupported(f"the router scores by {router.scoring_func} with a bias")
    refuse_if(
        biases is not None and not _is_dense(biases, torch.float32),
        "the router's bias is not FP32",
    )
    kind = replace(
        given,
        scoring=scoring,
        renormalizes=bool(router.renormalize),
        factor=getattr(router, "routed_scaling_factor", 1.0),
        has_bias=biases is not None,
    )
    if isinstance(router, GroupedTopKRouter):
        kind = _grouped(router, kind)
    table = getattr(router, "_hash_indices_table", None)
    if table is not None:
        refuse_if(
            scoring != Scoring.SQRT_SOFTPLUS
            or not _is_dense(table, torch.int32, torch.int64),
            "the router's hash table is not DeepSeek-V4's",
        )
        kind = replace(kind, is_hashed=True, id=table.dtype)
    return Router(kind, biases, table)


def _grouped(router: GroupedTopKRouter, kind: RouterKind) -> RouterKind:
    groups, kept = router.num_expert_group, router.topk_group
    # vLLM routes the others with `torch.topk`, whose ties are not defined.
    refuse_if(
        (kind.scoring, kind.has_bias) != (Scoring.SIGMOID, True)
        or not envs.VLLM_USE_FUSED_MOE_GROUPED_TOPK,
        "grouped top-k is not by sigmoid with a bias",
    )
    size, rest = divmod(kind.experts, groups)
    refuse_if(
        rest or size < 2 or not kept <= groups <= 32 or kept * size < kind.top_k,
        f"the experts do not make {groups} groups",
    )
    is_small = (
        size <= 512
        if groups == 1
        else size <= 32 and kept <= 4 and groups * size <= 256
    )
    refuse_if(
        kind.logit != torch.float32 and not (is_small and kind.top_k <= 8),
        "vLLM would round the scores of these groups to 16 bits",
    )
    return replace(
        kind, scoring=Scoring.SIGMOID_BY_TANH, groups=groups, top_groups=kept
    )


def gate_weights(gate: torch.nn.Module, dtype: torch.dtype, tile_rows: int) -> Matrix:
    refuse_if(
        type(gate) not in (GateLinear, ReplicatedLinear),
        f"it is a {type(gate).__name__}",
    )
    refuse_if(getattr(gate, "weight", None) is None, "its weights are packed")
    refuse_if(gate.weight.dtype != dtype, f"its weights are {gate.weight.dtype}")
    refuse_for(why_not_plain(gate))
    matrix = linear_weights(gate, dtype)
    layout = matrix.stored.layout
    assert isinstance(layout, Unquantized)
    refuse_if(layout.rows % tile_rows, f"it has no multiple of {GATE_ROWS} experts")
    stored = replace(matrix.stored, layout=replace(layout, tile_rows=tile_rows))
    return replace(matrix, stored=stored)


def _is_dense(tensor: torch.Tensor, *dtypes: torch.dtype) -> bool:
    return tensor.dtype in dtypes and tensor.is_contiguous()
