# SPDX-License-Identifier: Apache-2.0
"""The kernel, and what the tuner needs in order to choose its block size."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from vllm.config import VllmConfig
from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm.model_executor.kernels.jit.requirements import why_not_kernels
from vllm.model_executor.layers.activation import ReLUSquaredActivation
from vllm.overlay.device import Device
from vllm.overlay.paths.toy_relu2 import ENABLED, PATH
from vllm.overlay.reasons import refuse_for, refuse_if, setting
from vllm.overlay.timing import Calls
from vllm.overlay.tunable import Outputs, Speedups, Tunable, winner
from vllm.utils.math_utils import cdiv


@dataclass(frozen=True)
class Relu2(Kernels):
    file = Path(__file__).with_suffix(".cuh")
    threads: int

    def constants(self) -> dict[str, object]:
        return {"T": torch.bfloat16, "kThreads": self.threads}

    def __call__(self, x: torch.Tensor) -> torch.Tensor | None:
        """None leaves the call to stock."""
        if x.dtype != torch.bfloat16 or not x.is_contiguous():
            return None
        PATH.count("relu2")
        y, grid = torch.empty_like(x), (cdiv(x.numel(), self.threads), 1)
        arguments = self.pack(x=x, y=y, count=x.numel())
        self.program().launch("toy_relu2", grid, self.threads, arguments)
        return y


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    refuse_if(ENABLED.read() == "off", setting(ENABLED.name, "off"))
    refuse_for(why_not_kernels(config, device))
    layers = [each for each in model.modules() if type(each) is ReLUSquaredActivation]
    return [Activations(layers, config.device_config.device)] if layers else []


class Activations(Tunable):
    kind, route = "BF16", "relu2"
    candidates, sizes = (Relu2(64), Relu2(256)), (1, 2)

    def __init__(self, layers: list[torch.nn.Module], device: torch.device) -> None:
        self.layers, self.stock = layers, layers[0].forward_cuda
        self.x = torch.linspace(-1, 3, 1000, device=device).bfloat16().view(2, -1)

    def outputs(self) -> Iterator[Outputs]:
        fp32, ours = self.x.float().relu() ** 2, [n(self.x) for n in self.candidates]
        yield Outputs(fp32, self.stock(self.x), ours)

    def arms(self, size: int) -> list[Calls]:
        return [[partial(n, self.x[:size])] for n in (self.stock, *self.candidates)]

    def attach(self, member: object, speedups: Speedups | None) -> str | None:
        best = ((size, winner(each)) for size, each in (speedups or {}).items())
        chosen = {size: self.candidates[n] for size, n in best if n is not None}
        for layer in self.layers:
            layer.toy = chosen
        return ", ".join(f"{n.threads} threads at M={m}" for m, n in chosen.items())
