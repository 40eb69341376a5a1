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
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8
from vllm.v1.worker.workspace import init_workspace_manager
from vllm_overlay.moe.inputs import Batch, Weights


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
    moe = {
        "num_experts": shape.experts,
        "num_local_experts": shape.experts,
        "num_logical_experts": shape.experts,
        "intermediate_size": shape.intermediate,
        "hidden_dim": shape.hidden,
        "experts_per_token": shape.top_k,
        "activation": MoEActivation.SILU,
        "routing_method": config.RoutingMethodType.TopK,
        "moe_parallel_config": config.FusedMoEParallelConfig.make_no_parallel(),
        "in_dtype": dtype,
        "device": device,
    }
    forced = {"VLLM_OVERLAY_MOE_BACKEND": backend} if backend else {}
    default_config = _set_up_worker(device)
    with (
        mock.patch.dict(os.environ, forced),
        set_current_vllm_config(vllm_config or default_config),
    ):
        kernel = fp8.make_fp8_moe_kernel(
            config.fp8_w8a8_moe_quant_config(**quant | (quant_options or {})),
            config.FusedMoEConfig(**moe | (moe_options or {})),
            experts,
            fp8.Fp8MoeBackend.TRITON,
        )
    return Layer(weights, kernel)


@functools.cache
def _set_up_worker(device: torch.device) -> VllmConfig:
    init_workspace_manager(device)
    return VllmConfig()
