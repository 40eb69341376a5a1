# SPDX-License-Identifier: Apache-2.0
"""Launch a kind of block's kernels."""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import torch

from vllm.model_executor.kernels.gemv.matrix import Matrix
from vllm.model_executor.kernels.gemv.norm import RmsNorm, norm_before
from vllm.model_executor.kernels.jit import fusing
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import Kind, Mlp, Parts
from vllm.model_executor.layers.fused_moe.dispatch.block.source import (
    GATE_ROWS,
    UP_ROWS,
    Source,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.tiling import (
    capacity_for,
    tiling,
)
from vllm.overlay.device import Device
from vllm.utils.math_utils import cdiv

if TYPE_CHECKING:
    from vllm.model_executor.kernels.jit.nvrtc import Node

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
    # To compute first. Then `x` is one of its outputs.
    norm: RmsNorm | None = None


@cache
def source_for(kind: Kind, tokens: int, device: Device, choice: int = 0) -> Source:
    capacity = capacity_for(tokens)
    return Source(kind, capacity, tiling(kind, capacity, device, choice))


def run_block(
    source: Source, parts: Parts, call: Call
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Return the shared expert's output, if it is a part, and the routed experts'."""
    kind, x, tokens = source.kind, call.x, len(call.x)
    visits, groups = source.visits(tokens), cdiv(tokens, 8)
    node, norm = _norm_before(source, call) or (None, call.norm)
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
    shared: tuple[torch.Tensor | None, torch.Tensor | None] = None, None
    if kind.shared:
        shared = x.new_empty((groups, columns, kind.shared.width)), torch.empty_like(x)
    total = torch.empty_like(x) if source.adds else None
    tiles, splits = kind.hidden // 16, source.tiling.down_splits
    sums, ended = None, None
    if splits > 1:
        outputs = 2 if kind.shared else 1
        sums = x.new_empty((splits, outputs, *x.shape), dtype=torch.float32)
        ended = x.new_empty(tiles, dtype=torch.int32)

    router = parts.router
    arguments = source.pack(
        x=x,
        shared_x=call.shared_x,
        tokens=tokens,
        visits=visits,
        token_id_bytes=0 if call.token_ids is None else call.token_ids.itemsize,
        logit_bytes=0 if logits is None else logits.itemsize,
        gate=_matrix(parts.gate),
        shared_gate=_matrix(parts.shared_gate),
        logits=logits,
        shared_logits=shared_logits,
        score_biases=router.biases,
        token_ids=call.token_ids,
        expert_ids=router.hash_table if kind.router.is_hashed else call.expert_ids,
        expert_weights=call.expert_weights,
        is_padding=call.is_padding,
        expert_map=parts.expert_map,
        plan=plan,
        parts=sums,
        ended=ended,
        routed=_mlp(parts.routed, *routed),
        shared=_mlp(parts.shared, *shared),
        total=None,
        norm=norm and norm._asdict(),
    )

    launch = source.program().launch
    # The first kernel lets the others start only once the block's inputs are written.
    early = *parts.weights, norm and norm.weight
    gates = kind.router.experts // GATE_ROWS if kind.gate else 0
    if gates := gates + bool(kind.shared_gate):
        name, grid = "moe_block_gate", (gates, groups)
        if norm:
            name, grid = "moe_block_gate_after_norm", (gates + 1, 1)
        launch(name, grid, 32 * source.gate_warps, arguments, 0, early, node)
    if node:
        fusing.note_fused("norm in router")
    if plan is not None:
        launch("moe_block_plan", (1, 1), 32 * min(tokens, 32), arguments, early=early)
    if not norm and (gates or plan is not None):
        early += (x, call.shared_x, shared[0])
    rows = visits * kind.routed.up_rows
    rows += groups * kind.shared.up_rows if kind.shared else 0
    grid = rows // UP_ROWS, 1
    launch("moe_block_up", grid, 32 * source.up_warps, arguments, early=early)
    # `up` has waited for the routing.
    early += (logits, shared_logits, plan, call.is_padding, call.token_ids)
    early += (call.expert_ids, call.expert_weights)
    grid, threads = (tiles, splits), 32 * source.tiling.down.warps
    memory = source.down_shared_bytes
    down = fusing.Launch(source, "moe_block_down", grid, threads, arguments, memory)
    down.start(early)
    if total is not None and shared[1] is not None:
        fusing.offer(down.node, fusing.Addends(down, shared[1], routed[1], total))
    return shared[1], routed[1]


def _norm_before(source: Source, call: Call) -> "tuple[Node, RmsNorm] | None":
    if not source.normalizes:
        return None
    is_one = call.shared_x is None or fusing.is_same(call.x, call.shared_x)
    return norm_before(call.x) if is_one else None


def _matrix(matrix: Matrix | None) -> dict[str, object] | None:
    return matrix.tensors._asdict() if matrix else None


def _mlp(mlp: Mlp | None, inner: object, output: object) -> dict[str, object] | None:
    if mlp is None:
        return None
    return dict(up=_matrix(mlp.up), down=_matrix(mlp.down), inner=inner, output=output)
