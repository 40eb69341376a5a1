# SPDX-License-Identifier: Apache-2.0
"""Recognise the weights of a linear layer."""

import torch

from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.gemv.backends import row_major
from vllm.model_executor.kernels.gemv.matrix import Matrix, Unsupported, refuse_if
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

# These leave the weights in the checkpoint's layout, or as its transposed view.
_BLOCK_FP8 = (
    kernels.TritonFp8BlockLinearKernel,
    kernels.CutlassFp8BlockLinearKernel,
    kernels.DeepGemmFp8BlockLinearKernel,
    kernels.FlashInferFp8DeepGemmDynamicBlockLinearKernel,
)


def linear_weights(layer: LinearBase, dtype: torch.dtype) -> Matrix:
    refuse_if(not isinstance(layer, LinearBase), f"it is a {type(layer).__name__}")
    refuse_if(layer.bias is not None and layer.skip_bias_add, "it defers its bias")
    method = layer.quant_method
    if type(method) is UnquantizedLinearMethod:
        return row_major(layer.weight, dtype, biases=layer.bias)
    # compressed-tensors keeps its kernel one level down.
    method = getattr(layer, "scheme", method)
    kernel = getattr(method, "fp8_linear", method)
    if type(kernel) in _BLOCK_FP8:
        scales = getattr(layer, "weight_scale_inv", None)
        scales = layer.weight_scale if scales is None else scales
        block = list(layer.weight_block_size)
        return row_major(layer.weight, dtype, scales, block, layer.bias)
    if type(kernel) is kernels.CutlassFp8LinearKernel:
        return row_major(layer.weight.T, dtype, layer.weight_scale, biases=layer.bias)
    raise Unsupported(f"vLLM chose {type(kernel).__name__}")
