# SPDX-License-Identifier: Apache-2.0
"""What a block computes, in FP32 and on the layer's own weights."""

import torch

from vllm.model_executor.layers.fused_moe.dispatch.block.parts import (
    Activation,
    Function,
    Mlp,
    Pairing,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.trial import Trial


def reference(trial: Trial) -> torch.Tensor:
    """[output, token, column], with vLLM's routing, and the routed experts' last."""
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
    both = mlp.up.apply(x, expert)[:, : mlp.kind.up_rows]
    if mlp.pairing == Pairing.NO_GATE:
        return mlp.down.apply(_function(mlp.activation, both), expert)
    run = {Pairing.INTERLEAVED: 1, Pairing.UP_FIRST_BY_32: 32}.get(
        mlp.pairing, mlp.width
    )
    gate, up = both.unflatten(1, (-1, 2, run)).movedim(2, 0).flatten(2)
    if mlp.pairing in (Pairing.UP_FIRST, Pairing.UP_FIRST_BY_32):
        gate, up = up, gate
    if limit := mlp.activation.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    inner = _function(mlp.activation, gate) * (up + mlp.activation.beta)
    return mlp.down.apply(inner, expert)


def _function(activation: Activation, x: torch.Tensor) -> torch.Tensor:
    if activation.function == Function.SILU:
        return x * (activation.alpha * x).sigmoid()
    if activation.function == Function.RELU2:
        return x.relu().square()
    is_exact = activation.function == Function.GELU
    return torch.nn.functional.gelu(x, approximate="none" if is_exact else "tanh")
