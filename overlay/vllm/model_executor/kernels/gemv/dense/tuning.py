# SPDX-License-Identifier: Apache-2.0
"""Offer the tuner each kind of linear layer, with a few tilings of the GEMV."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from vllm.config import VllmConfig
from vllm.model_executor.kernels.gemv.dense import grouped, hooks, kinds
from vllm.model_executor.kernels.gemv.linear import linear_kernel
from vllm.model_executor.kernels.gemv.linear_kernel import (
    SIZES,
    candidates,
    served_tokens,
)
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
    checked,
    errors,
    winner,
)

_CALLS = 8


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    hooks.kernels.clear()
    grouped.kernels.clear()
    refuse_for(hooks.why_not_engine(config, device))
    found = kinds.find_kinds(model, config.model_config.dtype)
    largest = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
    if ENABLED.read() == "always":  # Only timing tells whether a wider kernel wins.
        largest = 1
    return [
        Linears(replace(kind, most_tokens=most), layers, device)
        for most in SIZES
        if min(served_tokens(most)) <= largest
        for kind, layers in found.items()
    ]


class Linears(Tunable):
    kind: kinds.Kind

    def __init__(
        self, kind: kinds.Kind, layers: list[kinds.AnyLayer], device: Device
    ) -> None:
        self.kind, self.layers, self.sizes = kind, layers, SIZES[kind.most_tokens]
        self.candidates = candidates(
            kind.stored,
            kind.dtype,
            device,
            kind.takes_fp8,
            kind.most_tokens,
            kind.groups or 1,
        )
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
        layer = self.layers[0]
        # A layer of one row has too few outputs at a few tokens to compare errors.
        for x in (self.random_tokens(n) for n in self.sizes if n >= 8):
            served = served_tokens(self.kind.most_tokens)
            counts = (n for n, timed in served.items() if max(timed, 8) == len(x))
            ours = (
                torch.cat([layer.gemv(each, part) for part in x.split(count)]).flatten()
                for count in checked(counts, [len(x)])
                for each in self.candidates
            )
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
        """A small kernel precedes each call, but lets none start early."""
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

    def overlaps(self, size: int) -> bool:
        return size <= 8

    def attach(self, member: object, speedups: Speedups | None) -> str | None:
        kind, served = self.kind, []
        table: dict = grouped.kernels if kind.groups else hooks.kernels
        for tokens, timed in served_tokens(kind.most_tokens).items():
            if speedups and (best := winner(speedups[timed])) is not None:
                key = kind.stored, kind.groups or kind.input_dtype, tokens
                table[key] = self.candidates[best]
                served.append(tokens)
        if kind.most_tokens > 8 and served:
            return f"M={served[0]} to {served[-1]}"
        return f"M={', '.join(map(str, served))}" if served else None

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
