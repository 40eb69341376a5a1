# SPDX-License-Identifier: Apache-2.0
"""Offer the tuner DeepSeek-V4's hyper-connections."""

import torch

from vllm.config import VllmConfig
from vllm.model_executor.kernels.decode_mhc import hooks, launch
from vllm.model_executor.kernels.jit.requirements import why_not_kernels
from vllm.overlay.device import Device
from vllm.overlay.paths.decode_mhc import ENABLED, PATH
from vllm.overlay.reasons import (
    USE_HOPPER,
    Checks,
    Reason,
    refuse_for,
    refuse_if,
    setting,
)
from vllm.overlay.tunable import Speedups, Tunable, by_kind
from vllm.overlay.watch import full_name

# By name, since other cards and models should not have to import it.
_LAYER = "vllm.models.deepseek_v4.nvidia.model.DeepseekV4DecoderLayer"


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    hooks.hidden_sizes.clear()
    if layers := [each for each in model.modules() if hasattr(each, "hc_ffn_fn")]:
        refuse_if(ENABLED.read() == "0", setting(ENABLED.name, 0))
        # It is not timed, so it serves only where it is known to win.
        refuse_if(not device.is_hopper, Reason("it needs a Hopper GPU", USE_HOPPER))
        refuse_for(why_not_kernels(config, device))
    kinds = by_kind(PATH, layers, _recognise)
    return [HyperConnections(kind, devices[0]) for kind, devices in kinds.items()]


def _recognise(layer: torch.nn.Module) -> tuple[launch.Mhc, torch.device]:
    refuse_if(full_name(type(layer)) != _LAYER, "the model is not DeepSeek-V4")
    projection = layer.hc_ffn_fn
    refuse_for(launch.why_not_shape(projection.shape))
    return launch.Mhc(projection.shape[1] // launch.STREAMS), projection.device


class HyperConnections(Tunable):
    kind: launch.Mhc
    route = "mhc"

    def __init__(self, kind: launch.Mhc, device: torch.device) -> None:
        self.kind, self.candidates, self._device = kind, [kind], device

    def checks(self) -> Checks:
        """Against vLLM's reference, since stock's kernel would have to compile."""
        from vllm.model_executor.kernels.decode_mhc import trial

        inputs = trial.random_inputs(hooks.MAX_TOKENS, self.kind.hidden, self._device)
        error = trial.error(launch.run(inputs, trial.CONSTANTS), inputs)
        yield not error < trial.TOLERANCE, "they differ from vLLM's reference"

    def attach(self, member: object, speedups: Speedups | None) -> str | None:
        if speedups is None:
            return None
        hooks.hidden_sizes.add(self.kind.hidden)
        return f"up to {hooks.MAX_TOKENS} tokens"
