# SPDX-License-Identifier: Apache-2.0
"""Recognise the weights of a linear layer."""

from typing import Any

import torch

from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.gemv.backends import (
    humming,
    machete,
    marlin_linear,
    row_major,
)
from vllm.model_executor.kernels.gemv.layouts import Tensors
from vllm.model_executor.kernels.gemv.matrix import Matrix
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.utils import get_live_param
from vllm.overlay.reasons import Unsupported, refuse_if
from vllm.overlay.watch import full_name
from vllm.scalar_type import scalar_types

# These multiply by `weight` as it is. Qwen4's has vLLM's own kernel for a few tokens.
_UNQUANTIZED = {
    "vllm.model_executor.layers.linear.UnquantizedLinearMethod",
    "vllm.models.qwen4_exp.nvidia.low_latency_gemm.Qwen4ExpLowLatencyLinearMethod",
}
# These leave the weights in the checkpoint's layout, or as its transposed view.
_BLOCK_FP8 = (
    kernels.TritonFp8BlockLinearKernel,
    kernels.CutlassFp8BlockLinearKernel,
    kernels.DeepGemmFp8BlockLinearKernel,
    kernels.FlashInferFp8DeepGemmDynamicBlockLinearKernel,
)
HUMMING = (
    kernels.HummingLinearKernel,
    kernels.HummingNvFp4LinearKernel,
    kernels.HummingMxFp4LinearKernel,
)
MARLIN = (
    kernels.MarlinLinearKernel,
    kernels.MarlinNvFp4LinearKernel,
    kernels.MarlinMxFp4LinearKernel,
)


def is_unquantized(layer: LinearBase) -> bool:
    return full_name(type(layer.quant_method)) in _UNQUANTIZED


def linear_kernel(layer: LinearBase) -> Any:
    """What multiplies for the layer. Some methods keep it further down."""
    method = getattr(layer, "scheme", layer.quant_method)
    # AutoRound's scheme holds GPTQ's, AWQ's or FP8's method.
    method = getattr(getattr(method, "scheme", None), "linear_method", method)
    return getattr(method, "fp8_linear", None) or getattr(method, "kernel", method)


def linear_weights(
    layer: LinearBase, dtype: torch.dtype, with_bias: bool = True
) -> Matrix:
    refuse_if(not isinstance(layer, LinearBase), f"it is a {type(layer).__name__}")
    bias = layer.bias if with_bias else None
    refuse_if(bias is not None and layer.skip_bias_add, "it defers its bias")
    if is_unquantized(layer):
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
    if type(kernel) in HUMMING:
        return _humming(layer, kernel, dtype, bias)
    if type(kernel) in MARLIN:
        return _marlin(layer, kernel, dtype, bias)
    raise Unsupported(f"vLLM chose {type(kernel).__name__}")


def _humming(
    layer: LinearBase, kernel: Any, dtype: torch.dtype, bias: torch.Tensor | None
) -> Matrix:
    config = kernel.layer_config
    rotation = layer.weight_schema.hadamard_block_size or 1
    refuse_if(
        config.input_quant_mode.should_quantize or rotation > 1,
        "Humming quantises or rotates the inputs",
    )
    names = "weight_scale", "zero_point", "weight_scale_2"
    extras = (get_live_param(layer, name) for name in names)
    return humming(config, Tensors._make((layer.weight, *extras, bias)), dtype)


def _marlin(
    layer: LinearBase, kernel: Any, dtype: torch.dtype, bias: torch.Tensor | None
) -> Matrix:
    if type(kernel) is kernels.MarlinLinearKernel:
        values, scales, zero_points = kernel._get_weight_params(layer)
        tensors = Tensors(values, scales, zero_points, biases=bias)
        return marlin_linear(tensors, kernel.config.weight_type.id, dtype)
    second = getattr(layer, "weight_global_scale", None)
    tensors = Tensors(layer.weight, layer.weight_scale, None, second, bias)
    return marlin_linear(tensors, scalar_types.float4_e2m1f.id, dtype)
