# SPDX-License-Identifier: Apache-2.0
"""What a MoE layer should return, computed in FP32 with no quantised activations."""

import torch

from vllm_overlay.harness.fp8 import dequantize
from vllm_overlay.suites.moe_dispatch.inputs import Batch, Weights

MAX_ERROR = 0.01


def reference(
    weights: Weights, batch: Batch, clamp: float | None = None
) -> torch.Tensor:
    inputs = batch.hidden_states.float()
    output = torch.zeros_like(inputs)
    for expert in batch.topk_ids[batch.topk_ids >= 0].unique().tolist():
        tokens, slots = (batch.topk_ids == expert).nonzero(as_tuple=True)
        w1 = dequantize(weights.w1[expert], weights.w1_scale[expert])
        w2 = dequantize(weights.w2[expert], weights.w2_scale[expert])
        gate, up = (inputs[tokens] @ w1.T).chunk(2, -1)
        if clamp is not None:
            gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        routed = (torch.nn.functional.silu(gate) * up) @ w2.T
        output.index_add_(0, tokens, routed * batch.topk_weights[tokens, slots, None])
    return output


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative L2 error, in FP64 so that tiny values do not square to zero."""
    return float((actual.double() - expected).norm() / expected.double().norm())


def accurate(error: float, stock_error: float) -> bool:
    """The bar for the GEMV. NaN does not pass."""
    return error <= MAX_ERROR and error <= stock_error


def as_accurate(error: float, stock_error: float) -> bool:
    """The bar for DeepGEMM, which rounds activations to FP8 where stock does."""
    return error <= 1.1 * stock_error
