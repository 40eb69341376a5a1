# SPDX-License-Identifier: Apache-2.0
"""Describe the MoE layers that vLLM has built."""

from dataclasses import dataclass

import torch

from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

# vLLM's names for the types of weights, where the tables have another.
_FORMATS = {
    "None": "bf16",
    "float4e0m3": "int4",
    "uint4": "int4",
    "float4e2m1": "mxfp4",
}


@dataclass(frozen=True)
class LayerKind:
    format: str
    backend: str
    # One rank's number of experts, N, K and top-k.
    shape: tuple[int, int, int, int]


def moe_runners(config: VllmConfig) -> list[MoERunner]:
    layers = config.compilation_config.static_forward_context.values()
    return [each for each in layers if isinstance(each, MoERunner)]


def kind_of(runner: MoERunner) -> LayerKind:
    config, method = runner.moe_config, runner.routed_experts.quant_method
    method = getattr(method, "old_quant_method", method)  # Under LoRA's.
    kernel = getattr(runner.routed_experts.quant_method, "moe_kernel", None)
    shape = (
        config.num_local_experts,
        config.intermediate_size_per_partition,
        config.hidden_dim,
        config.experts_per_token,
    )
    backend = type(kernel.fused_experts if kernel else method).__name__
    return LayerKind(_format(method), backend, shape)


def _format(method: object) -> str:
    if (quant := getattr(method, "moe_quant_config", None)) is None:
        return "unknown"
    name = str(quant.weight_quant_dtype).removeprefix("torch.")
    if name.startswith(("float8", "fp8")):
        return "fp8-block" if quant.block_shape else "fp8-channel"
    if name == "float4e2m1" and quant.w1_scale.dtype == torch.float8_e4m3fn:
        return "nvfp4"
    return _FORMATS.get(name, name)
