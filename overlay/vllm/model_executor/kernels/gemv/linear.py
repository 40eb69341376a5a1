# SPDX-License-Identifier: Apache-2.0
"""Recognise the weights of a linear layer."""

from typing import Any

import torch

from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.gemv.backends import machete, row_major
from vllm.model_executor.kernels.gemv.layouts import Tensors
from vllm.model_executor.kernels.gemv.matrix import Matrix, Unsupported, refuse_if
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

# These leave the weights in the checkpoint's layout, or as its transposed view.
_BLOCK_FP8 = (
    kernels.TritonFp8BlockLinearKernel,
    kernels.CutlassFp8BlockLinearKernel,
    kernels.DeepGemmFp8BlockLinearKernel,
    kernels.FlashInferFp8DeepGemmDynamicBlockLinearKernel,
)


def linear_kernel(layer: LinearBase) -> Any:
    """What multiplies for the layer. compressed-tensors keeps it one level down."""
    method = getattr(layer, "scheme", layer.quant_method)
    return getattr(method, "fp8_linear", None) or getattr(method, "kernel", method)


def linear_weights(
    layer: LinearBase, dtype: torch.dtype, with_bias: bool = True
) -> Matrix:
    refuse_if(not isinstance(layer, LinearBase), f"it is a {type(layer).__name__}")
    bias = layer.bias if with_bias else None
    refuse_if(bias is not None and layer.skip_bias_add, "it defers its bias")
    if type(layer.quant_method) is UnquantizedLinearMethod:
        return row_major(layer.weight, dtype, biases=bias)
    kernel = linear_kernel(layer)
    if type(kernel) in _BLOCK_FP8:
        scales = getattr(layer, "weight_scale_inv", None)
        scales = layer.weight_scale if scales is None else scales
        block = list(layer.weight_block_size)
        return row_major(layer.weight, dtype, scales, block, bias)
    if type(kernel) is kernels.CutlassFp8LinearKernel:
        return row_major(layer.weight.T, dtype, layer.weight_scale, biases=bias)
    if type(kernel) is kernels.MacheteLinearKernel:
        bits = kernel.config.weight_type.size_bits
        refuse_if(bits != 4, f"Machete has {bits}-bit weights")
        values, scales, offsets = kernel._get_weight_params(layer)
        offsets = offsets if kernel.config.zero_points else None
        return machete(Tensors(values, scales, offsets, biases=bias), dtype)
    raise Unsupported(f"vLLM chose {type(kernel).__name__}")
