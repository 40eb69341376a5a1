# SPDX-License-Identifier: Apache-2.0
"""Find the routed experts' weights, for each backend whose layout is known."""

from collections.abc import Callable
from typing import Any

import torch

from vllm.model_executor.kernels.gemv import backends
from vllm.model_executor.kernels.gemv.layouts import Tensors
from vllm.model_executor.kernels.gemv.matrix import Matrix
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    MoEActivation,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import (
    Activation,
    Function,
    Mlp,
    Pairing,
)
from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import CutlassExpertsFp8
from vllm.model_executor.layers.fused_moe.experts.flashinfer_cutedsl_sm90_moe import (
    FlashInferCuteDSLSm90Experts,
)
from vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe import (
    FlashInferExperts,
)
from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import (
    HummingGroupedExperts,
    HummingIndexedExperts,
)
from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import (
    OAITritonExperts,
    OAITritonMxfp4ExpertsMonolithic,
)
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.experts.triton_cutlass_moe import (
    TritonOrCutlassExperts,
)
from vllm.model_executor.layers.fused_moe.experts.triton_deep_gemm_moe import (
    TritonOrDeepGemmExperts,
)
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import triton_weight
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.overlay.reasons import Unsupported, refuse_if
from vllm.overlay.watch import full_name

_GPT_OSS = Activation(limit=7.0, alpha=1.702, beta=1.0)
_UNCLAMPED = {
    MoEActivation.GELU: Function.GELU,
    MoEActivation.GELU_TANH: Function.GELU_TANH,
    MoEActivation.SILU_NO_MUL: Function.SILU,
    MoEActivation.GELU_NO_MUL: Function.GELU,
    MoEActivation.GELU_TANH_NO_MUL: Function.GELU_TANH,
    MoEActivation.RELU2_NO_MUL: Function.RELU2,
}
# It is Marlin, unless the model sums the experts. By name, since its import is slow.
_V4_MARLIN = "vllm.models.deepseek_v41.nvidia.quantization.DeferringMarlinExperts"
# They hand a call to their `moe_kernel`, with the layer's weights, and do nothing else.
METHODS = {
    "vllm.model_executor.layers.fused_moe.fused_moe_method_base.FusedMoEMethodBase",
    (
        "vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method"
        ".UnquantizedFusedMoEMethod"
    ),
    "vllm.model_executor.layers.quantization.auto_awq.AutoAWQMoEMethod",
    "vllm.model_executor.layers.quantization.auto_gptq.AutoGPTQMoEMethod",
    (
        "vllm.model_executor.layers.quantization.compressed_tensors"
        ".compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod"
    ),
    (
        "vllm.model_executor.layers.quantization.compressed_tensors"
        ".compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8.CompressedTensorsW8A8Fp8MoEMethod"
    ),
    (
        "vllm.model_executor.layers.quantization.compressed_tensors"
        ".compressed_tensors_moe.compressed_tensors_moe_wna16.CompressedTensorsWNA16MoEMethod"
    ),
    "vllm.model_executor.layers.quantization.fp8.Fp8MoEMethod",
    "vllm.model_executor.layers.quantization.humming.HummingMoEMethod",
    "vllm.model_executor.layers.quantization.modelopt.ModelOptFp8MoEMethod",
    "vllm.model_executor.layers.quantization.modelopt.ModelOptNvFp4FusedMoE",
    "vllm.model_executor.layers.quantization.moe_wna16.MoeWNA16Method",
    "vllm.model_executor.layers.quantization.mxfp4.GptOssMxfp4MoEMethod",
    "vllm.model_executor.layers.quantization.mxfp4.Mxfp4MoEMethod",
    "vllm.model_executor.layers.quantization.online.moe_base.OnlineMoEMethodBase",
    "vllm.model_executor.layers.quantization.quark.quark_moe.QuarkNvfp4MoEMethod",
    "vllm.model_executor.layers.quantization.quark.quark_moe.QuarkOCP_MX_MoEMethod",
    "vllm.model_executor.layers.quantization.quark.quark_moe.QuarkW4A16Int4MoEMethod",
    "vllm.model_executor.layers.quantization.quark.quark_moe.QuarkW8A8Fp8MoEMethod",
}
# Given the layer, its backend, and 1 or 2 for the projection.
_Reader = Callable[[RoutedExperts, Any, int], Matrix]


def _weight(layer: RoutedExperts, n: int) -> Any:
    return triton_weight(layer, "w13_weight" if n == 1 else "w2_weight")


def _row_major(layer: RoutedExperts, experts: Any, n: int) -> Matrix:
    quant = experts.quant_config
    refuse_if(getattr(quant, f"w{n}_zp") is not None, "the weights have zero points")
    return backends.row_major(
        _weight(layer, n),
        experts.moe_config.in_dtype,
        getattr(quant, f"w{n}_scale"),
        quant.block_shape and list(quant.block_shape),
        getattr(quant, f"w{n}_bias"),
    )


def _flashinfer(layer: RoutedExperts, experts: Any, n: int) -> Matrix:
    refuse_if(experts.quant_config.w1_bias is not None, "FlashInfer has biases")
    return _row_major(layer, experts, n)


def _triton_kernels(layer: RoutedExperts, experts: Any, n: int) -> Matrix:
    quant = experts.quant_config
    scales = getattr(getattr(quant, f"w{n}_precision"), "weight_scale", None)
    refuse_if(
        scales is None or experts.moe_config.in_dtype != torch.bfloat16,
        "triton_kernels is not vLLM's own copy, or the dtype is not BF16",
    )
    biases = getattr(quant, f"w{n}_bias")
    return backends.triton_kernels(_weight(layer, n), scales, biases)


def _humming(layer: RoutedExperts, experts: Any, n: int) -> Matrix:
    quant = experts.quant_config
    refuse_if(
        getattr(quant, f"w{n}_hadamard_block_size") > 1, "Humming rotates the inputs"
    )
    config = getattr(quant, f"w{n}_humming_config")
    tensors = _tensors(layer, quant, n)
    return backends.humming(config, tensors, experts.moe_config.in_dtype)


def _marlin(layer: RoutedExperts, experts: MarlinExperts, n: int) -> Matrix:
    quant = experts.quant_config
    is_fp4 = quant.use_mxfp4_w4a16 or quant.use_nvfp4_w4a16
    refuse_if(not (is_fp4 or quant.use_int4_w4a16), "Marlin has 8-bit weights")
    refuse_if(
        experts.emulate_mxfp8_activations, "the model asks for rounded activations"
    )
    tensors = _tensors(layer, quant, n)
    return backends.marlin(tensors, is_fp4, experts.moe_config.in_dtype)


def _tensors(layer: RoutedExperts, quant: Any, n: int) -> Tensors:
    names = f"w{n}_scale", f"w{n}_zp", f"g{n}_alphas", f"w{n}_bias"
    return Tensors(_weight(layer, n), *(getattr(quant, name) for name in names))


# Not their subclasses, which may repack the weights or change the arithmetic.
BACKENDS: dict[type, tuple[_Reader, Pairing]] = {
    TritonExperts: (_row_major, Pairing.GATE_FIRST),
    TritonOrDeepGemmExperts: (_row_major, Pairing.GATE_FIRST),
    TritonOrCutlassExperts: (_row_major, Pairing.GATE_FIRST),
    CutlassExpertsFp8: (_row_major, Pairing.GATE_FIRST),
    FlashInferExperts: (_flashinfer, Pairing.UP_FIRST),
    FlashInferCuteDSLSm90Experts: (_flashinfer, Pairing.UP_FIRST_BY_32),
    OAITritonExperts: (_triton_kernels, Pairing.GATE_FIRST),
    OAITritonMxfp4ExpertsMonolithic: (_triton_kernels, Pairing.GATE_FIRST),
    HummingIndexedExperts: (_humming, Pairing.GATE_FIRST),
    HummingGroupedExperts: (_humming, Pairing.GATE_FIRST),
    MarlinExperts: (_marlin, Pairing.GATE_FIRST),
}


def backend_of(experts: Any) -> type:
    """The class to look up in BACKENDS."""
    kind = type(experts)
    return MarlinExperts if full_name(kind) == _V4_MARLIN else kind


def routed_mlp(layer: RoutedExperts, experts: Any) -> Mlp:
    """`experts` is the layer's backend, which BACKENDS knows."""
    read, pairing = BACKENDS[backend_of(experts)]
    if layer.activation == MoEActivation.SWIGLUOAI:
        refuse_if(pairing != Pairing.GATE_FIRST, "FlashInfer reorders gpt-oss's rows")
        pairing = Pairing.INTERLEAVED
    elif not layer.activation.is_gated:
        pairing = Pairing.NO_GATE
    width = experts.moe_config.intermediate_size_per_partition
    up, down = read(layer, experts, 1), read(layer, experts, 2)
    if read is _marlin:
        # It pads the gate and the up rows alike, with scales of zero.
        width = down.stored.layout.columns
    return Mlp(width, up, down, pairing, _activation(layer, experts))


def _activation(layer: RoutedExperts, experts: Any) -> Activation:
    if layer.activation == MoEActivation.SWIGLUOAI:
        return _GPT_OSS
    config = ApplyMoEActivationConfig.from_configs(
        experts.moe_config, experts.quant_config
    )
    limit = config.clamp_limit
    refuse_if(limit is not None and not limit > 0, "the SwiGLU clamp is not positive")
    refuse_if(
        type(experts) in (TritonOrDeepGemmExperts, FlashInferExperts)
        and limit != experts.quant_config.gemm1_clamp_limit,
        "vLLM's backends disagree on the SwiGLU clamp",
    )
    if layer.activation == MoEActivation.SWIGLUOAI_UNINTERLEAVE:
        return Activation(Function.SILU, limit or 0.0, config.alpha, config.beta)
    if layer.activation == MoEActivation.SILU and (config.alpha, config.beta) == (1, 0):
        return Activation(Function.SILU, limit or 0.0)
    is_plain = (limit, config.alpha, config.beta) == (None, 1, 0)
    if layer.activation in _UNCLAMPED and is_plain:
        return Activation(_UNCLAMPED[layer.activation])
    variant = "" if is_plain else "a variant of "
    raise Unsupported(f"the activation is {variant}{layer.activation.value}")
