# SPDX-License-Identifier: Apache-2.0
"""What a model calls: two operators for compiled graphs, and hooks for the others."""

from typing import Any

import torch
from torch._ops import OpOverloadPacket

from vllm.ir import ops as ir_ops
from vllm.ir.op import IrOp
from vllm.model_executor.kernels.fusions.eligibility import MAX_TOKENS
from vllm.model_executor.kernels.fusions.launch import FP8, MOST_HEAD_SIZE, Rope, Small
from vllm.model_executor.kernels.gemv.norm import MOST_COLUMNS, RmsNorm
from vllm.model_executor.kernels.jit import fusing
from vllm.overlay.paths.step_fusions import PATH
from vllm.utils.torch_utils import direct_register_custom_op

Outputs = tuple[torch.Tensor, torch.Tensor]
# By dtype, those that have passed their check on every rank.
kernels: dict[torch.dtype, Small] = {}


def suits_norm(weight: torch.Tensor, x: torch.Tensor, *others: torch.Tensor) -> bool:
    """As far as a compiler's fake tensors tell."""
    return (
        x.ndim >= 2
        and x.shape[-1] % 8 == 0
        and 0 < x.shape[-1] <= MOST_COLUMNS
        and weight.shape == x.shape[-1:]
        and all(each.shape == x.shape for each in others)
        and all(n.dtype == x.dtype and n.is_contiguous() for n in (weight, x, *others))
    )


def suits_rope(rope: Rope) -> bool:
    """Likewise."""
    dtype, table, scale = rope.queries.dtype, rope.table, rope.query_scale
    weights = (
        each for each in (rope.query_weight, rope.key_weight) if each is not None
    )
    return (
        (rope.positions.dtype, rope.positions.stride()) == (torch.int64, (1,))
        and all(
            (each.ndim, each.dtype, each.stride(-1)) == (2, dtype, 1)
            for each in (rope.queries, rope.keys)
        )
        and table.dtype in (dtype, torch.float32)
        and table.ndim == 2
        and table.is_contiguous()
        and table.shape[1] <= rope.size <= MOST_HEAD_SIZE
        and rope.size % 2 == 0
        and all(
            (n.dtype, n.shape, n.stride()) == (dtype, (rope.size,), (1,))
            for n in weights
        )
        and (scale is None or (scale.dtype, scale.numel()) == (torch.float32, 1))
    )


def takes_norm(weight: torch.Tensor, x: torch.Tensor, *others: torch.Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and 0 < x.shape[:-1].numel() <= MAX_TOKENS
        and x.dtype in kernels
        and suits_norm(weight, x, *others)
        and not any(each.data_ptr() % 16 for each in (weight, x, *others))
    )


def try_silu_and_mul(x: torch.Tensor, op: object) -> torch.Tensor | None:
    """None leaves the call to the layer's `op`, which may be wrapped or replaced."""
    if (
        torch.compiler.is_compiling()
        or not (x.ndim == 2 and 0 < x.shape[0] <= MAX_TOKENS)
        or x.dtype not in kernels
        or not (isinstance(op, OpOverloadPacket) and op.__name__ == "silu_and_mul")
        or not (x.is_contiguous() and x.shape[1] > 0)
        or (x.shape[1] | x.data_ptr()) % 16
    ):
        return None
    PATH.count("activation")
    return kernels[x.dtype].activate(x)


def add_shared(
    shared: torch.Tensor | None, routed: torch.Tensor
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Two outputs with the same sum. The first is None if the MoE block has added."""
    if shared is None or torch.compiler.is_compiling():
        return shared, routed
    total = fusing.try_sum(shared, routed)
    return (shared, routed) if total is None else (None, total)


def norm(
    x: torch.Tensor,
    addend: torch.Tensor | None,
    residual: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float,
    offset: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The normed tokens and the new residual, by the formula of `struct RmsNorm`."""
    if x.ndim > 2:  # Transformers' models have a dimension for the batch.
        addend = None if addend is None else addend.flatten(0, -2)
        terms = x.flatten(0, -2), addend, residual.flatten(0, -2)
        normed, summed = norm(*terms, weight, epsilon, offset)
        return normed.view(x.shape), summed.view(x.shape)
    addend, x = add_shared(addend, x)
    others = [residual] if addend is None else [residual, addend]
    if not takes_norm(weight, x, *others):
        return stock_norm(x, addend, residual, weight, epsilon, offset)
    work = RmsNorm.of(x, addend, residual, weight, epsilon, offset)
    kernels[x.dtype].normalize(work)
    PATH.count("norm")
    return work.normed, work.summed


def stock_norm(
    x: torch.Tensor,
    addend: torch.Tensor | None,
    residual: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float,
    offset: float,
) -> Outputs:
    """For a compiled graph that runs before the kernels' check, or after it failed."""
    x = x if addend is None else x + addend
    weight = weight.float() + offset if offset else weight
    return _stock(ir_ops.fused_add_rms_norm, x, residual, weight, epsilon)


def rope(
    positions: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    table: torch.Tensor,
    query_weight: torch.Tensor | None,
    key_weight: torch.Tensor | None,
    query_scale: torch.Tensor | None,
    size: int,
    is_neox: bool,
    epsilon: float,
    offset: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The arguments are the fields of `Rope`."""
    tensors = positions, queries, keys, table, query_weight, key_weight, query_scale
    work = Rope(*tensors, size, is_neox, epsilon, offset)
    if not (
        queries.dtype in kernels and 0 < len(queries) <= MAX_TOKENS and suits_rope(work)
    ):
        return stock_rope(work)
    PATH.count("rope")
    return kernels[queries.dtype].rotate(work)


def stock_rope(rope: Rope) -> Outputs:
    """Likewise."""

    def normed(heads: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        if weight is None:
            return heads
        weight = weight.float() + rope.offset if rope.offset else weight
        each = heads.unflatten(1, (-1, rope.size))
        return _stock(ir_ops.rms_norm, each, weight, rope.epsilon).flatten(1)

    queries, keys = _stock(
        ir_ops.rotary_embedding,
        rope.positions[: len(rope.queries)],
        normed(rope.queries, rope.query_weight),
        normed(rope.keys, rope.key_weight),
        *(rope.size, rope.table, rope.is_neox),
    )
    if rope.query_scale is not None:
        limit = torch.finfo(FP8).max
        queries = (queries.float() / rope.query_scale).clamp(-limit, limit).to(FP8)
    return queries.contiguous(), keys.contiguous()


def _stock(op: IrOp, *arguments: Any) -> Any:
    """vLLM's CUDA kernel if that takes the call, and otherwise its torch code."""
    kernel = op.impls["vllm_c"]
    is_taken = arguments[0].device.type == "cuda" and kernel.supports_args(*arguments)
    return (kernel if is_taken else op.impls["native"]).func_impl_fn(*arguments)


def _norm_fake(x: torch.Tensor, *_: object) -> Outputs:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _rope_fake(*arguments: Any) -> Outputs:
    work = Rope._make(arguments)
    dtype = work.queries.dtype if work.query_scale is None else FP8
    queries = work.queries.new_empty(work.queries.shape, dtype=dtype)
    return queries, work.keys.new_empty(work.keys.shape)


_STRIDES = (torch.Tag.needs_exact_strides,)
direct_register_custom_op("step_norm", norm, fake_impl=_norm_fake, tags=_STRIDES)
direct_register_custom_op("step_rope", rope, fake_impl=_rope_fake, tags=_STRIDES)
