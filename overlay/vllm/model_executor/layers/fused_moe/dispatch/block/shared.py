# SPDX-License-Identifier: Apache-2.0
"""Recognise a layer's shared expert."""

import torch

from vllm.model_executor.kernels.gemv.linear import linear_weights
from vllm.model_executor.kernels.gemv.matrix import Matrix
from vllm.model_executor.layers.activation import (
    ReLUSquaredActivation,
    SiluAndMul,
    SiluAndMulWithClamp,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import (
    Activation,
    Function,
    Mlp,
    Pairing,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.router import gate_weights
from vllm.model_executor.layers.fused_moe.dispatch.bypassed import why_not_plain
from vllm.overlay.reasons import Unsupported, refuse_for, refuse_if
from vllm.overlay.watch import full_name

# Their forward is down(act(gate_up(x))), times sigmoid(expert_gate(x)) if it exists.
# By name, since importing a model takes seconds.
_MLPS = (
    "vllm.model_executor.models.deepseek_v2.DeepseekV2MLP",
    "vllm.model_executor.models.glm4_moe.Glm4MoeMLP",
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeMLP",
    "vllm.models.deepseek_v4.nvidia.model.DeepseekV4MLP",
    "vllm.models.glm5next.common.model.Glm5NextMLP",
)
# Its forward is down(act(up(x))).
_UNGATED = "vllm.models.nemotron_h.common.model.NemotronHMLP"


def shared_mlp(mlp: torch.nn.Module, dtype: torch.dtype) -> tuple[Mlp, Matrix | None]:
    """Its weights, and those of its gate."""
    kind = type(mlp)
    refuse_if(full_name(kind) not in (*_MLPS, _UNGATED), f"it is a {kind.__name__}")
    refuse_for(why_not_plain(mlp))
    refuse_if(mlp.down_proj.reduce_results, "it reduces its own output")
    refuse_if(mlp.down_proj.bias is not None, "it has biases")
    up, down = projections(mlp, dtype)
    pairing = Pairing.GATE_FIRST if full_name(kind) in _MLPS else Pairing.NO_GATE
    width = mlp.down_proj.input_size_per_partition
    gate = getattr(mlp, "expert_gate", None)
    return (
        Mlp(width, up, down, pairing, _activation(mlp.act_fn, pairing)),
        None if gate is None else gate_weights(gate, dtype, 1),
    )


def projections(mlp: torch.nn.Module, dtype: torch.dtype) -> list[Matrix]:
    up = mlp.up_proj if full_name(type(mlp)) == _UNGATED else mlp.gate_up_proj
    return [linear_weights(each, dtype) for each in (up, mlp.down_proj)]


def _activation(function: torch.nn.Module, pairing: Pairing) -> Activation:
    if pairing == Pairing.NO_GATE:
        if type(function) is ReLUSquaredActivation:
            return Activation(Function.RELU2)
    elif type(function) is SiluAndMul:
        return Activation()
    elif type(function) is SiluAndMulWithClamp and function.swiglu_limit > 0:
        settings = function.swiglu_limit, function.alpha, function.beta
        return Activation(Function.SILU, *settings)
    raise Unsupported(f"its activation is {type(function).__name__}")
