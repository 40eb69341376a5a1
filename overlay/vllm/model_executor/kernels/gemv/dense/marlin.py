# SPDX-License-Identifier: Apache-2.0
"""The hook in vLLM's custom op for Marlin."""

import torch

from vllm.model_executor.kernels.gemv.backends import marlin_linear
from vllm.model_executor.kernels.gemv.dense import hooks
from vllm.model_executor.kernels.gemv.layouts import Tensors


def try_marlin(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scales: torch.Tensor,
    second_scale: torch.Tensor | None,
    zero_points: torch.Tensor | None,
    type_id: int,
) -> torch.Tensor | None:
    """None leaves the call to stock."""
    tensors = Tensors(weight, scales, zero_points, second_scale)
    return hooks.try_matrix(x, lambda: marlin_linear(tensors, type_id, x.dtype), bias)
