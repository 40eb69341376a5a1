# SPDX-License-Identifier: Apache-2.0
"""List the objects through which stock computes what a MoE fast path stands in for."""

from collections.abc import Iterator
from typing import Any

import torch

from vllm.model_executor.layers.linear import LinearBase
from vllm.overlay.reasons import Checks, predicate, unless
from vllm.overlay.watch import defined_by, why_altered

# The attributes by which a layer, its method or its backend passes a call on.
_DELEGATES = (
    *("quant_method", "scheme", "linear_method", "fmt", "fp8_linear", "kernel"),
    *("prepare_finalize", "fused_experts", "experts", "fallback_experts"),
)
# A linear layer, method or scheme of these passes a call on to its kernel, and does
# nothing else. One that rotates or rounds the activations is not among them.
_PLAIN = {
    "vllm.model_executor.layers.fused_moe.router.gate_linear.GateLinear",
    "vllm.model_executor.layers.linear.ColumnParallelLinear",
    "vllm.model_executor.layers.linear.ReplicatedLinear",
    "vllm.model_executor.layers.linear.RowParallelLinear",
    "vllm.model_executor.layers.linear.UnquantizedLinearMethod",
    "vllm.model_executor.layers.quantization.auto_awq.AutoAWQMarlinLinearMethod",
    "vllm.model_executor.layers.quantization.auto_gptq.AutoGPTQLinearMethod",
    (
        "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors"
        ".CompressedTensorsLinearMethod"
    ),
    (
        "vllm.model_executor.layers.quantization.compressed_tensors.schemes"
        ".compressed_tensors_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4"
    ),
    (
        "vllm.model_executor.layers.quantization.compressed_tensors.schemes"
        ".compressed_tensors_w4a4_nvfp4.CompressedTensorsW4A4Fp4"
    ),
    (
        "vllm.model_executor.layers.quantization.compressed_tensors.schemes"
        ".compressed_tensors_w8a8_fp8.CompressedTensorsW8A8Fp8"
    ),
    (
        "vllm.model_executor.layers.quantization.compressed_tensors.schemes"
        ".compressed_tensors_wNa16.CompressedTensorsWNA16"
    ),
    "vllm.model_executor.layers.quantization.fbgemm_fp8.FBGEMMFp8LinearMethod",
    "vllm.model_executor.layers.quantization.fp8.Fp8LinearMethod",
    "vllm.model_executor.layers.quantization.inc.inc_linear.INCLinearMethod",
    (
        "vllm.model_executor.layers.quantization.inc.schemes.inc_wna16_linear"
        ".INCWNA16LinearScheme"
    ),
    "vllm.model_executor.layers.quantization.modelopt.FormatScheme",
    "vllm.model_executor.layers.quantization.modelopt.ModelOptLinearMethod",
    "vllm.model_executor.layers.quantization.modelopt._Fp8PbWoPartialBlock",
    "vllm.model_executor.layers.quantization.online.fp8.Fp8PerBlockOnlineLinearMethod",
    (
        "vllm.model_executor.layers.quantization.online.fp8"
        ".Fp8PerTensorOnlineLinearMethod"
    ),
    "vllm.model_executor.layers.quantization.online.fp8.Fp8PtpcOnlineLinearMethod",
    (
        "vllm.model_executor.layers.quantization.online.nvfp4"
        ".Nvfp4WeightOnlyOnlineLinearMethod"
    ),
    "vllm.model_executor.layers.quantization.quark.quark.QuarkLinearMethod",
    "vllm.model_executor.layers.quantization.quark.schemes.quark_nvfp4.QuarkNVFP4",
    (
        "vllm.model_executor.layers.quantization.quark.schemes.quark_w4a16_int4"
        ".QuarkW4A16Int4"
    ),
    (
        "vllm.model_executor.layers.quantization.quark.schemes.quark_w8a8_fp8"
        ".QuarkW8A8Fp8"
    ),
    (
        "vllm.model_executor.layers.quantization.quark.schemes.quark_w8a8_fp8"
        ".QuarkW8A8Fp8PerBlock"
    ),
    "vllm.models.qwen4_exp.nvidia.low_latency_gemm._Qwen4ExpLowLatencyApply",
}


def module_parts(module: torch.nn.Module) -> Iterator[object]:
    for each in module.modules():
        yield from with_delegates(each)


def kernel_parts(kernel: Any) -> Iterator[object]:
    """Of a `FusedMoEKernel`."""
    yield kernel
    yield from with_delegates(kernel.impl)


@predicate
def why_not_plain(module: torch.nn.Module) -> Checks:
    """Whether its linear layers only multiply, and nothing else runs with it."""
    yield unless(why_altered(module_parts(module)))
    for layer in (each for each in module.modules() if isinstance(each, LinearBase)):
        method = layer.quant_method
        scheme = getattr(layer, "scheme", getattr(method, "scheme", None))
        classes = (
            defined_by(layer, "forward")
            | defined_by(method, "apply")
            | defined_by(getattr(method, "fmt", None), "apply")
            | defined_by(scheme, "apply_weights")
            | defined_by(getattr(scheme, "linear_method", None), "apply")
        )
        for name in sorted(classes - _PLAIN):
            yield True, f"a linear layer runs {name.rpartition('.')[2]}"


def with_delegates(owner: object) -> Iterator[object]:
    yield owner
    for name in _DELEGATES:
        # A submodule is not in `vars`.
        if hasattr(delegate := vars(owner).get(name), "__dict__"):
            yield from with_delegates(delegate)
