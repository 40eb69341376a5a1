# SPDX-License-Identifier: Apache-2.0
"""Check a block against stock and against FP32, on the layer's own weights."""

import torch

from vllm.model_executor.kernels.gemv.requirements import (
    ERROR_RATIO,
    ROUNDING,
    STOCK_ERROR,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.layer import MoEBlock, Output
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import Mlp, Pairing
from vllm.model_executor.layers.fused_moe.dispatch.block.tiling import CAPACITIES
from vllm.model_executor.layers.fused_moe.dispatch.block.trial import Trial
from vllm.overlay.fast_path import Checks, predicate

_TOKENS = 6


@predicate
def why_not_accurate(block: MoEBlock) -> Checks:
    """A token may fail: rounding in the router's GEMM can give it another expert."""
    trial = Trial.make(block, CAPACITIES[-1], seed=0, gain=_gain(block))
    sample = trial[:_TOKENS]
    expected = reference(sample)
    stock = errors(sample.unfused(), expected)
    yield (
        (~(stock <= STOCK_ERROR)).any(0).sum() > 1,
        "vLLM's kernels do not give what the weights' layout implies",
    )
    for capacity in CAPACITIES:
        calls = [trial[n : n + capacity] for n in range(0, _TOKENS, capacity)]
        output = torch.cat([stacked(each.fused()) for each in calls], 1)
        close = errors(output[:, :_TOKENS], expected) <= ERROR_RATIO * stock + ROUNDING
        yield (~close).any(0).sum() > 1, "it is further from FP32 than vLLM's kernels"


@predicate
def why_not_like_stock(block: MoEBlock) -> Checks:
    """A coarse check, which is quick enough for every layer."""
    trial = Trial.make(block, _TOKENS, seed=0, gain=_gain(block))
    ours = stacked(trial.fused()).clone()
    close = errors(trial.unfused(), ours) <= STOCK_ERROR
    yield (~close).any(0).sum() > _TOKENS // 2, "vLLM's kernels give something else"


def stacked(output: Output) -> torch.Tensor:
    """[output, token, column], with the routed experts' last."""
    if isinstance(output, tuple):
        return torch.stack(output)
    return output[None] if output.ndim == 2 else output


def errors(output: Output, expected: torch.Tensor) -> torch.Tensor:
    """The relative error of each output of `expected` and each token."""
    difference = stacked(output)[-len(expected) :].double() - expected
    return difference.norm(dim=2) / expected.double().norm(dim=2).clamp(min=1e-30)


def reference(trial: Trial) -> torch.Tensor:
    """The outputs that the kernels compute, in FP32 and with vLLM's routing."""
    parts, x = trial.block.parts, trial.x.float()
    weights, ids = trial.stock_routes()
    if parts.expert_map is not None:
        ids = parts.expert_map[ids.long()].where(ids >= 0, -1)
    routed = torch.zeros_like(x)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, slots = (ids == expert).nonzero().T
        outputs = _mlp(parts.routed, x[tokens], expert)[:, : parts.hidden]
        routed.index_add_(0, tokens, outputs * weights[tokens, slots, None])
    if parts.shared is None:
        return routed[None]
    shared = _mlp(parts.shared, x, 0)
    if parts.shared_gate:
        shared *= parts.shared_gate.apply(x).sigmoid()
    return torch.stack([shared, routed])


def _mlp(mlp: Mlp, x: torch.Tensor, expert: int) -> torch.Tensor:
    both = mlp.up.apply(x, expert)[:, : 2 * mlp.width]
    run = {Pairing.INTERLEAVED: 1, Pairing.UP_FIRST_BY_32: 32}.get(
        mlp.pairing, mlp.width
    )
    gate, up = both.unflatten(1, (-1, 2, run)).movedim(2, 0).flatten(2)
    if mlp.pairing in (Pairing.UP_FIRST, Pairing.UP_FIRST_BY_32):
        gate, up = up, gate
    swiglu = mlp.activation
    if limit := swiglu.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    inner = gate * (swiglu.alpha * gate).sigmoid() * (up + swiglu.beta)
    return mlp.down.apply(inner, expert)


def _gain(block: MoEBlock) -> float:
    """Trainers start from dummy weights, for which stock would round all to zero."""
    x = Trial.make(block, 1, seed=0).x.float()
    size = block.parts.routed.up.apply(x).std().nan_to_num(1)
    return float(
        (1 / size).clamp(1, 2**13 if block.kind.dtype == torch.float16 else 2**20)
    )
