# SPDX-License-Identifier: Apache-2.0
"""Offer the tuner each kind of linear layer, with a few tilings of the GEMV."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from vllm.config import VllmConfig
from vllm.model_executor.kernels.gemv.dense import grouped, hooks, kinds
from vllm.model_executor.kernels.gemv.dense.kernel import candidates
from vllm.model_executor.kernels.gemv.linear import linear_kernel
from vllm.overlay.device import Device
from vllm.overlay.paths.linear_gemv import ENABLED
from vllm.overlay.reasons import Checks, refuse_for
from vllm.overlay.timing import Calls
from vllm.overlay.tunable import (
    LOSES,
    ROUNDING,
    WINS,
    Outputs,
    Speedups,
    Tunable,
    errors,
    winner,
)

_CALLS = 8


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    hooks.kernels.clear()
    grouped.kernels.clear()
    refuse_for(hooks.why_not_engine(config, device))
    found = kinds.find_kinds(model, config.model_config.dtype)
    return [Linears(kind, layers, device) for kind, layers in found.items()]


class Linears(Tunable):
    kind: kinds.Kind
    sizes = (1, 2, 4, hooks.MAX_TOKENS)

    def __init__(
        self, kind: kinds.Kind, layers: list[kinds.AnyLayer], device: Device
    ) -> None:
        self.kind, self.layers = kind, layers
        self.candidates = candidates(kind.stored, kind.dtype, device, kind.takes_fp8)
        self.route = "grouped" if kind.groups else "gemv"
        # Not the layers themselves, whose weights a reload frees.
        self.layout = partial(_kinds_of, [each.module for each in layers], kind.dtype)

    def backend(self) -> str:
        return type(linear_kernel(self.layers[0].module)).__name__

    def planned(self) -> Speedups | None:
        if ENABLED.read() != "always":
            return None
        return {m: [WINS] + [LOSES] * len(self.candidates[1:]) for m in self.sizes}

    def outputs(self) -> Iterator[Outputs]:
        """As one vector each, since a layer may have a single row."""
        layer, x = self.layers[0], self.random_tokens(hooks.MAX_TOKENS)
        ours = (layer.gemv(each, x).flatten() for each in self.candidates)
        yield Outputs(layer.exact(x).flatten(), layer.stock(x).flatten(), ours)

    def checks(self) -> Checks:
        yield from super().checks()
        if kinds.has_reordered_bias(layer := self.layers[0]):
            # With no product beside it, even a small bias shows.
            zeros, bias = 0 * self.random_tokens(1), layer.module.bias
            ours = layer.gemv(self.candidates[0], zeros, bias)
            yield (
                not errors(ours, layer.stock(zeros, bias)) <= ROUNDING,
                "vLLM's kernel reads the bias in another order",
            )

    def arms(self, size: int) -> list[Calls]:
        """A small kernel precedes each call, as in a step. Ours would overlap more."""
        layers, x = self.layers[:_CALLS], self.random_tokens(size)

        def spaced(call: Callable[..., object], *kernel: object) -> None:
            call(*kernel, x.neg_())

        return [
            [partial(spaced, each.stock) for each in layers],
            *(
                [partial(spaced, each.gemv, k) for each in layers]
                for k in self.candidates
            ),
        ]

    def overhead(self, size: int) -> Calls:
        return [self.random_tokens(size).neg_] * len(self.layers[:_CALLS])

    def attach(self, member: object, speedups: Speedups | None) -> str | None:
        kind, served = self.kind, []
        table: dict = grouped.kernels if kind.groups else hooks.kernels
        for tokens in range(1, hooks.MAX_TOKENS + 1):
            timed = min(size for size in self.sizes if size >= tokens)
            if speedups and (best := winner(speedups[timed])) is not None:
                key = kind.stored, kind.groups or kind.input_dtype, tokens
                table[key] = self.candidates[best]
                served.append(str(tokens))
        return f"M={', '.join(served)}" if served else None

    def random_tokens(self, count: int) -> torch.Tensor:
        kind, device = self.kind, self.layers[0].matrix.tensors.values.device
        random = torch.Generator(device).manual_seed(0)
        shape = count, max(kind.groups, 1) * kind.stored.layout.columns
        return torch.randn(shape, generator=random, device=device, dtype=kind.dtype)


def _kinds_of(modules: list[torch.nn.Module], dtype: torch.dtype) -> object:
    try:
        return [kinds.recognise(module, dtype)[0] for module in modules]
    # Whatever it is, a reload has to end as it does on stock.
    except Exception:
        return None
