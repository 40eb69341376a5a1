# SPDX-License-Identifier: Apache-2.0
"""Compile a kind of block's kernels, and launch them."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from vllm.model_executor.kernels.gemv.matrix import Matrix
from vllm.model_executor.kernels.hopper import nvrtc
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import Kind, Mlp, Parts
from vllm.model_executor.layers.fused_moe.dispatch.block.source import (
    DIRECTORIES,
    GATE_ROWS,
    Source,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.tiling import (
    CAPACITIES,
    tiling,
)
from vllm.utils.math_utils import cdiv

# `struct Visit`, and the count before the first.
_VISIT_BYTES, _COUNT_BYTES = 48, 16


@dataclass(frozen=True)
class Call:
    """Dense tensors. Which of them a block needs depends on its kind."""

    x: torch.Tensor
    shared_x: torch.Tensor | None = None
    is_padding: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    token_ids: torch.Tensor | None = None
    expert_ids: torch.Tensor | None = None
    expert_weights: torch.Tensor | None = None


def source_for(kind: Kind, tokens: int) -> Source:
    return _source(kind, next(each for each in CAPACITIES if each >= tokens))


@cache
def _source(kind: Kind, capacity: int) -> Source:
    return Source(kind, capacity, tiling(kind, capacity))


@cache
def compiled(source: Source) -> nvrtc.Program:
    return nvrtc.Program(str(source), DIRECTORIES)


def run_block(
    source: Source, parts: Parts, call: Call
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Return the shared expert's output, if it is a part, and the routed experts'."""
    kind, x, tokens = source.kind, call.x, len(call.x)
    visits, groups = source.visits(tokens), cdiv(tokens, 8)
    # Allocated on each call, so that a CUDA graph's pool owns what it points at.
    logits, shared_logits, plan = call.logits, None, None
    if kind.gate:
        logits = x.new_empty((tokens, kind.router.experts), dtype=kind.router.logit)
    if kind.shared_gate:
        shared_logits = x.new_empty(tokens, dtype=torch.float32)
    if source.capacity > 1:
        plan = x.new_empty(_COUNT_BYTES + visits * _VISIT_BYTES, dtype=torch.uint8)
    columns = min(source.capacity, 8)
    routed = x.new_empty((visits, columns, kind.routed.width)), torch.empty_like(x)
    shared: tuple[torch.Tensor | None, ...] = None, None
    if kind.shared:
        shared = x.new_empty((groups, columns, kind.shared.width)), torch.empty_like(x)

    router = parts.router
    ids = router.hash_table if kind.router.is_hashed else call.expert_ids
    words = np.array(
        [
            *_addresses(x, call.shared_x),
            *(tokens, visits),
            *(
                0 if each is None else each.itemsize
                for each in (call.token_ids, logits)
            ),
            *_matrix(parts.gate),
            *_matrix(parts.shared_gate),
            *_addresses(logits, shared_logits, router.biases, call.token_ids, ids),
            *_addresses(call.expert_weights, call.is_padding, parts.expert_map, plan),
            *(*_mlp(parts.routed), *_addresses(*routed)),
            *(*_mlp(parts.shared), *_addresses(*shared)),
        ],
        np.uint64,
    )

    launch = compiled(source).launch
    # The first kernel lets the others start only once the block's inputs are written.
    early = parts.weights
    gates = kind.router.experts // GATE_ROWS if kind.gate else 0
    if gates := gates + bool(kind.shared_gate):
        launch(
            "moe_block_gate",
            (gates, groups),
            32 * source.gate_warps,
            words,
            early=early,
        )
    if plan is not None:
        launch("moe_block_plan", (1, 1), 32 * tokens, words, early=early)
    if gates or plan is not None:
        early += (x, call.shared_x, shared[0])
    widths = visits * kind.routed.width + groups * (
        kind.shared.width if kind.shared else 0
    )
    launch("moe_block_up", (widths // 16, 1), 32 * source.up_warps, words, early=early)
    # `up` has waited for the routing.
    early += (logits, shared_logits, plan, call.is_padding, call.token_ids)
    early += (call.expert_ids, call.expert_weights)
    threads = 32 * source.tiling.down.warps
    launch("moe_block_down", (kind.hidden // 16, 1), threads, words, early=early)
    return shared[1], routed[1]


def _addresses(*tensors: torch.Tensor | None) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]


def _matrix(matrix: Matrix | None) -> list[int]:
    return _addresses(*matrix.tensors if matrix else [None] * 5)


def _mlp(mlp: Mlp | None) -> list[int]:
    return _matrix(mlp.up if mlp else None) + _matrix(mlp.down if mlp else None)
