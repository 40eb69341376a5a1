# SPDX-License-Identifier: Apache-2.0
"""Whether our kernels compute what stock would. A predicate says why not, or None.

`why_not_model` needs only the layer's configuration and the card. The others look at
loaded weights, or at the tensors of one call.
"""

from typing import TypeAlias

import torch

import vllm.envs as envs
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.kernels.jit.requirements import is_offloading
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.dispatch.bypassed import why_not_plain
from vllm.model_executor.layers.fused_moe.dispatch.gemv import ID_DTYPES
from vllm.model_executor.layers.fused_moe.dispatch.shape import (
    SCALE_BLOCK,
    MoEShape,
    scale_shape,
)
from vllm.model_executor.layers.fused_moe.experts.triton_deep_gemm_moe import (
    TritonOrDeepGemmExperts,
)
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.fused_moe import _weights_host_resident
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.overlay import reasons
from vllm.overlay.device import Device, current_device
from vllm.overlay.reasons import Checks, Reason, predicate, unless
from vllm.overlay.watch import full_name
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON, triton
from vllm.utils.deep_gemm import is_deep_gemm_supported

try:
    from vllm.model_executor.kernels.linear import (
        CutlassFp8BlockLinearKernel,
        DeepGemmFp8BlockLinearKernel,
        FlashInferFp8DeepGemmDynamicBlockLinearKernel,
        TritonFp8BlockLinearKernel,
    )

    # These leave a linear layer's block-FP8 weights in the checkpoint's layout.
    LINEAR_KERNELS = (
        TritonFp8BlockLinearKernel,
        CutlassFp8BlockLinearKernel,
        DeepGemmFp8BlockLinearKernel,
        FlashInferFp8DeepGemmDynamicBlockLinearKernel,
    )
except ImportError:  # Their names in vLLM 0.35.0.
    from vllm.model_executor.kernels.linear import (
        CutlassFp8BlockScaledMMKernel,
        DeepGemmFp8BlockScaledMMKernel,
        FlashInferFp8DeepGEMMDynamicBlockScaledKernel,
        TritonFp8BlockScaledMMKernel,
    )

    LINEAR_KERNELS = (
        TritonFp8BlockScaledMMKernel,
        CutlassFp8BlockScaledMMKernel,
        DeepGemmFp8BlockScaledMMKernel,
        FlashInferFp8DeepGEMMDynamicBlockScaledKernel,
    )

# The backends that leave block-FP8 experts in the checkpoint's layout.
Experts: TypeAlias = TritonExperts | TritonOrDeepGemmExperts
NO_EXPERT_PARALLELISM = "Leave out --enable-expert-parallel."
# `SharedGemv` computes their forward. By name, since the models import this package.
_SHARED_EXPERTS = (
    "vllm.model_executor.models.deepseek_v2.DeepseekV2MLP",
    "vllm.model_executor.models.qwen3_moe.Qwen3MoeMLP",
)


@predicate
def why_not_model(
    config: FusedMoEConfig,
    experts: type[mk.FusedMoEExperts],
    shape: MoEShape,
    device: Device,
) -> Checks:
    """Check what the layer's configuration and the card decide."""
    yield unless(why_not_backend(experts, device))
    yield (
        not _has_e4m3_triton(device),
        "it needs an NVIDIA GPU of capability 8.9 or above",
    )
    yield config.use_ep, "expert parallelism is enabled", NO_EXPERT_PARALLELISM
    yield config.is_lora_enabled, reasons.LORA
    yield envs.VLLM_BATCH_INVARIANT, reasons.BATCH_INVARIANT
    engine = get_current_vllm_config_or_none()
    yield engine and is_offloading(engine), reasons.OFFLOADED
    yield (
        config.in_dtype not in (torch.bfloat16, torch.float16),
        reasons.NOT_16_BIT,
    )
    yield config.activation != MoEActivation.SILU, "the activation is not SiLU"
    yield config.has_bias, "the experts have biases"
    yield (
        shape.intermediate % SCALE_BLOCK or shape.hidden % SCALE_BLOCK,
        uneven(SCALE_BLOCK),
    )


@predicate
def why_not_layer(kernel: mk.FusedMoEKernel, shape: MoEShape) -> Checks:
    """Check that, and what is fixed once the layer's weights are loaded."""
    experts = kernel.fused_experts
    yield unless(
        why_not_model(kernel.moe_config, type(experts), shape, current_device())
    )
    yield (
        type(kernel.prepare_finalize) is not MoEPrepareAndFinalizeNoDPEPModular,
        "tokens go through all-to-all",
        NO_EXPERT_PARALLELISM,
    )

    swiglu = experts.activation_config
    yield (swiglu.alpha, swiglu.beta) != (1.0, 0.0), "SwiGLU has an alpha or a beta"
    yield (
        swiglu.clamp_limit is not None and not swiglu.clamp_limit > 0,
        "the SwiGLU clamp is not positive",
    )
    yield (
        type(experts) is not TritonExperts and _clamps_differ(experts),
        "vLLM's Triton and DeepGEMM kernels disagree on the SwiGLU clamp",
    )

    quant = experts.quant_config
    yield not quant.use_fp8_w8a8, "the layer is not FP8 W8A8"
    yield quant.block_shape is None, "scales are per tensor or per channel"
    yield (
        list(quant.block_shape) != [SCALE_BLOCK, SCALE_BLOCK],
        f"the block shape is {quant.block_shape}",
    )
    yield (
        quant.a1_scale is not None or quant.a2_scale is not None,
        "activation scales are static",
    )
    yield (
        quant.w1_bias is not None or quant.w2_bias is not None,
        "the experts have biases",
    )
    yield (
        not _is_aligned(quant.w1_scale, scale_shape(shape.w1), torch.float32)
        or not _is_aligned(quant.w2_scale, scale_shape(shape.w2), torch.float32),
        "the scales are not FP32 in the checkpoint's layout",
    )


def why_not_backend(experts: type[mk.FusedMoEExperts], device: Device) -> str | None:
    """Check the experts' class, which vLLM chooses from the card and the options."""
    # Other backends repack the weights, and subclasses change the arithmetic.
    # DeepGEMM repacks the scales on every GPU but Hopper.
    if experts is TritonExperts or (
        experts is TritonOrDeepGemmExperts and device.is_hopper
    ):
        return None
    return other_backend(experts)


def other_backend(chosen: type) -> Reason:
    advice = "Leave out any --moe-backend, or try --moe-backend triton."
    return Reason(f"vLLM chose {chosen.__name__}", advice)


def uneven(unit: int) -> Reason:
    advice = "Use fewer tensor-parallel ranks."
    return Reason(f"N or K is not a multiple of {unit}", advice)


@predicate
def why_not_deep_gemm(experts: Experts) -> Checks:
    """Check what DeepGEMM needs of a layer that has passed `why_not_layer`."""
    yield (
        not (envs.VLLM_USE_DEEP_GEMM and envs.VLLM_MOE_USE_DEEP_GEMM),
        "VLLM_USE_DEEP_GEMM or VLLM_MOE_USE_DEEP_GEMM is 0",
    )
    yield type(experts) is not TritonExperts, "vLLM runs it already"
    yield experts.moe_config.moe_backend != "auto", "--moe-backend names another"
    yield experts.moe_config.in_dtype != torch.bfloat16, "it writes only BF16"
    yield _clamps_differ(experts), "it would miss the SwiGLU clamp"
    # Blackwell's wants E8M0 scales, which would mean requantising the weights.
    yield (
        not current_device().is_hopper,
        "it takes the checkpoint's scales only on Hopper",
    )
    yield not is_deep_gemm_supported(), "vLLM finds no DeepGEMM, or no nvcc for it"


@predicate
def why_not_call(
    experts: Experts,
    shape: MoEShape,
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    activation: MoEActivation,
    expert_map: torch.Tensor | None,
    apply_router_weight_on_input: bool,
) -> Checks:
    """Check the arguments of one call, and what models set up after loading."""
    config, num_tokens = experts.moe_config, hidden_states.shape[0]
    yield expert_map is not None, "the layer has an expert map"
    yield apply_router_weight_on_input, "router weights apply to the input"
    yield activation != MoEActivation.SILU, "the activation is not SiLU"
    yield getattr(experts, "_lora_context", None) is not None, reasons.LORA
    yield experts.post_gemm2_hook is not None, "the layer has a post_gemm2_hook"
    yield (
        config.should_defer_moe_finalize(num_tokens)
        or getattr(experts, "defer_finalize", False),  # From vLLM 0.36.0.
        "finalize is deferred",
    )
    yield _weights_host_resident(w1, w2), reasons.OFFLOADED
    yield (
        not _is_aligned(hidden_states, (num_tokens, shape.hidden), config.in_dtype),
        "the input is not a dense [M, K] tensor of the layer's dtype",
    )
    yield (
        not _is_aligned(w1, shape.w1, torch.float8_e4m3fn)
        or not _is_aligned(w2, shape.w2, torch.float8_e4m3fn),
        "the weights are not E4M3 in the checkpoint's layout",
    )
    routes = (num_tokens, shape.top_k)
    yield (
        not _is_dense(topk_weights, routes, torch.float32)
        or not _is_dense(topk_ids, routes, *ID_DTYPES),
        "the routing is not dense [M, top-k] FP32 weights and integer ids",
    )


@predicate
def why_not_shared(mlp: torch.nn.Module) -> Checks:
    """Check the shared expert of a layer that has passed `why_not_layer`."""
    yield (
        envs.VLLM_DISABLE_SHARED_EXPERTS_STREAM
        or envs.VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD < 1,
        "its stream is turned off",
    )
    kind = type(mlp)
    yield full_name(kind) not in _SHARED_EXPERTS, f"it is a {kind.__name__}"
    yield type(mlp.act_fn) is not SiluAndMul, "the activation is not SiLU"
    yield mlp.down_proj.reduce_results, "it reduces its own output"
    for linear in (mlp.gate_up_proj, mlp.down_proj):
        kernel = getattr(linear.quant_method, "fp8_linear", linear.quant_method)
        yield (
            type(kernel) not in LINEAR_KERNELS,
            f"vLLM chose {type(kernel).__name__}",
        )
        yield linear.bias is not None, "it has biases"
        rows, columns = shape = linear.weight.shape
        scale = getattr(linear, "weight_scale_inv", None)
        yield (
            bool(rows % SCALE_BLOCK or columns % SCALE_BLOCK)
            or not _is_aligned(linear.weight, shape, torch.float8_e4m3fn)
            or scale is None
            or not _is_aligned(
                scale, (rows // SCALE_BLOCK, columns // SCALE_BLOCK), torch.float32
            ),
            "its weights are not E4M3 with FP32 scales, in whole blocks of 128",
        )
    yield unless(why_not_plain(mlp))


def is_one_token(tensor: torch.Tensor, shape: MoEShape, dtype: torch.dtype) -> bool:
    return _is_aligned(tensor, (1, shape.hidden), dtype)


def _clamps_differ(experts: Experts) -> bool:
    """vLLM's Triton backend also finds a clamp in the layer's config."""
    clamp = experts.activation_config.clamp_limit
    return bool(clamp != experts.quant_config.gemm1_clamp_limit)


def _has_e4m3_triton(device: Device) -> bool:
    is_cpu = current_platform.is_cpu()
    return HAS_TRITON and (
        device.has_fp8 or (is_cpu and triton.knobs.runtime.interpret)
    )


def _is_dense(
    tensor: torch.Tensor, shape: tuple[int, ...], *dtypes: torch.dtype
) -> bool:
    return tensor.shape == shape and tensor.dtype in dtypes and tensor.is_contiguous()


def _is_aligned(
    tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype
) -> bool:
    """Dense and on a 16-byte boundary, as the warmed-up kernels assume."""
    return _is_dense(tensor, shape, dtype) and tensor.data_ptr() % 16 == 0
