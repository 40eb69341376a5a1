# SPDX-License-Identifier: Apache-2.0
"""A MoE layer built by vLLM's own factory and called through its own entry point."""

import functools
import os
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

import vllm.model_executor.layers.fused_moe.config as config
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.model_executor.layers.fused_moe.experts.triton_deep_gemm_moe import (
    TritonOrDeepGemmExperts,
)
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.suites.moe_dispatch.inputs import Batch, Weights

_BACKENDS = {TritonOrDeepGemmExperts: fp8.Fp8MoeBackend.DEEPGEMM}


@dataclass(frozen=True)
class Layer:
    weights: Weights
    kernel: Any

    def __call__(self, batch: Batch, **overrides: Any) -> torch.Tensor:
        arguments = {
            "w1": self.weights.w1,
            "w2": self.weights.w2,
            "activation": self.kernel.moe_config.activation,
            "global_num_experts": self.weights.shape.experts,
            "expert_map": None,
            "apply_router_weight_on_input": False,
        }
        return self.kernel.apply(**vars(batch) | arguments | overrides)

    @property
    def gemv_calls(self) -> int:
        plan = self.kernel.dispatch_plan
        return 0 if plan is None else int(plan.gemv_calls)

    @property
    def deep_gemm_calls(self) -> int:
        plan = self.kernel.dispatch_plan
        return 0 if plan is None else int(plan.deep_gemm_calls)


def chosen_experts(shape: MoEShape, moe_backend: str = "auto") -> type:
    """The experts' class that `vllm serve --moe-backend ...` would take on this GPU."""
    if current_platform.is_cpu():  # Triton's interpreter is standing in for a GPU.
        return TritonExperts
    device = torch.device(current_platform.device_type)
    with set_current_vllm_config(_set_up_worker(device)):
        layer = _moe_config(shape, torch.bfloat16, device, moe_backend=moe_backend)
        keys = (kFp8Static128BlockSym, kFp8Dynamic128Sym)
        try:
            return fp8.select_fp8_moe_backend(layer, *keys)[1]
        except (ValueError, NotImplementedError) as error:
            raise OverlayError(f"vLLM cannot run {shape} here: {error}") from None


def make_layer(
    weights: Weights,
    backend: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    clamp: float | None = None,
    *,
    moe_options: dict[str, Any] | None = None,
    quant_options: dict[str, Any] | None = None,
    experts: type = TritonExperts,
    vllm_config: VllmConfig | None = None,
) -> Layer:
    """Build a layer as if VLLM_OVERLAY_MOE_BACKEND were `backend`, if that is given."""
    shape, device = weights.shape, weights.w1.device
    quant = {
        "w1_scale": weights.w1_scale,
        "w2_scale": weights.w2_scale,
        "block_shape": [128, 128],
        "gemm1_clamp_limit": clamp,
    }
    forced = {"VLLM_OVERLAY_MOE_BACKEND": backend} if backend else {}
    default_config = _set_up_worker(device)
    with (
        mock.patch.dict(os.environ, forced),
        set_current_vllm_config(vllm_config or default_config),
    ):
        kernel = fp8.make_fp8_moe_kernel(
            config.fp8_w8a8_moe_quant_config(**quant | (quant_options or {})),
            _moe_config(shape, dtype, device, **moe_options or {}),
            experts,
            _BACKENDS.get(experts, fp8.Fp8MoeBackend.TRITON),
        )
    return Layer(weights, kernel)


def _moe_config(
    shape: MoEShape, dtype: torch.dtype, device: torch.device, /, **options: Any
) -> config.FusedMoEConfig:
    defaults = {
        "num_experts": shape.experts,
        "num_local_experts": shape.experts,
        "num_logical_experts": shape.experts,
        "intermediate_size": shape.intermediate,
        "hidden_dim": shape.hidden,
        "experts_per_token": shape.top_k,
        "activation": MoEActivation.SILU,
        # A router that every backend supports, so that it rules none out.
        "routing_method": config.RoutingMethodType.Renormalize,
        "moe_parallel_config": config.FusedMoEParallelConfig.make_no_parallel(),
        "in_dtype": dtype,
        "device": device,
    }
    return config.FusedMoEConfig(**defaults | options)


@functools.cache
def _set_up_worker(device: torch.device) -> VllmConfig:
    init_workspace_manager(device)
    return VllmConfig()
