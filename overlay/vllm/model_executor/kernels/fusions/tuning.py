# SPDX-License-Identifier: Apache-2.0
"""Offer the tuner the small kernels. They are checked, and not timed."""

import functools
from collections.abc import Iterator

import torch

from vllm.config import CompilationMode, VllmConfig
from vllm.ir import ops as ir_ops
from vllm.model_executor.kernels.fusions import ops, trial
from vllm.model_executor.kernels.fusions.eligibility import MAX_TOKENS, why_not_engine
from vllm.model_executor.kernels.fusions.launch import Small
from vllm.model_executor.kernels.jit import fusing
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase
from vllm.overlay.device import Device
from vllm.overlay.paths.step_fusions import PATH
from vllm.overlay.reasons import refuse_for
from vllm.overlay.tunable import Outputs, Speedups, Tunable

_PROVIDER = "overlay"


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    ops.kernels.clear()
    fusing.count = None
    refuse_for(why_not_engine(config, device))
    kernels = Small(config.model_config.dtype, device.has_fp8)
    return [Fusions(kernels, model, config)]


class Fusions(Tunable):
    kind: Small
    route = "norm"

    def __init__(self, kind: Small, model: torch.nn.Module, config: VllmConfig) -> None:
        self.kind, self.candidates = kind, [kind]
        self._model, self._device = model, config.device_config.device
        self._is_compiled = config.compilation_config.mode != CompilationMode.NONE

    def outputs(self) -> Iterator[Outputs]:
        return trial.outputs(self.kind, self._device)

    def attach(self, member: object, speedups: Speedups | None) -> str | None:
        if speedups is None:
            return None
        ops.kernels[self.kind.dtype], fusing.count = self.kind, PATH.count
        op, sizes = ir_ops.fused_add_rms_norm, f"up to {MAX_TOKENS} tokens"
        # Another provider in the first place is the user's own choice.
        if not self._is_compiled and op.get_priority()[:1] == ["vllm_c"]:
            _register()
            op.set_default([_PROVIDER, *op.get_priority()])
        modules = list(self._model.modules())
        has_rope = any(isinstance(each, RotaryEmbeddingBase) for each in modules)
        if self._is_compiled and has_rope:
            PATH.report(f"rotary embeddings of {sizes}", of=self.kind, route="rope")
        if not self._is_compiled and any(type(n) is SiluAndMul for n in modules):
            PATH.report(f"SwiGLU for {sizes}", of=self.kind, route="activation")
        if any(isinstance(n, MoERunner) and n.shared_experts for n in modules):
            PATH.report("the shared expert's add", of=self.kind, route="shared sum")
        return f"any norm after a residual add, for {sizes}"


@functools.cache
def _register() -> None:
    """For models that are not compiled, and so meet no pass."""

    def supports(
        x: torch.Tensor,
        x_residual: torch.Tensor,
        weight: torch.Tensor | None,
        epsilon: float,
        variance_size: int | None = None,
    ) -> bool:
        if weight is None or variance_size is not None:
            return False
        return ops.takes_norm(weight, x, x_residual)

    @ir_ops.fused_add_rms_norm.register_impl(_PROVIDER, supports_args=supports)
    def fused_add_rms_norm(
        x: torch.Tensor,
        x_residual: torch.Tensor,
        weight: torch.Tensor | None,
        epsilon: float,
        variance_size: int | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert weight is not None
        return ops.norm(x, None, x_residual, weight, epsilon, 0.0)
