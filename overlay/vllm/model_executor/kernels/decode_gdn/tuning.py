# SPDX-License-Identifier: Apache-2.0
"""Offer the tuner each kind of gated delta net."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from vllm.config import CompilationMode, VllmConfig
from vllm.model_executor.kernels.decode_gdn import trial
from vllm.model_executor.kernels.decode_gdn.launch import MAX_TOKENS, Gdn
from vllm.model_executor.kernels.decode_gdn.layer import FusedDecode, recognise
from vllm.model_executor.kernels.jit.requirements import why_not_kernels
from vllm.overlay import reasons
from vllm.overlay.device import Device
from vllm.overlay.paths.decode_gdn import ENABLED, PATH
from vllm.overlay.reasons import Checks, predicate, refuse_for, setting, unless
from vllm.overlay.timing import Calls
from vllm.overlay.tunable import Outputs, Speedups, Tunable, by_kind, winning_run

_SIZES, _CALLS = (1, 4, 16, MAX_TOKENS), 4


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    if layers := [each for each in model.modules() if hasattr(each, "fused_decode")]:
        refuse_for(why_not_engine(config, device))
    kinds = by_kind(PATH, layers, lambda layer: (recognise(layer), layer))
    most = config.scheduler_config.max_num_seqs
    return [DeltaNets(kind, own, most) for kind, own in kinds.items()]


@predicate
def why_not_engine(config: VllmConfig, device: Device) -> Checks:
    yield ENABLED.read() == "0", setting(ENABLED.name, 0)
    yield unless(why_not_kernels(config, device))
    yield (
        config.speculative_config is not None,
        "vLLM has a kernel of its own for drafts",
    )
    yield (
        config.compilation_config.mode != CompilationMode.NONE,
        "the model is compiled",
    )
    yield config.parallel_config.use_ubatching, reasons.MICROBATCHING


class DeltaNets(Tunable):
    kind: Gdn
    route = "gdn"

    def __init__(self, kind: Gdn, layers: list[Any], most_requests: int) -> None:
        self.kind, self.candidates, self.layers = kind, [kind], layers
        self.sizes = [size for size in _SIZES if size < 4 * most_requests]
        self._device = layers[0].A_log.device

    def _arms(self) -> list[Any]:
        kind, device = self.kind, self._device
        weights, readers = trial.random_weights(kind, device), kind.new_readers(device)
        return [
            partial(trial.stock, kind, weights),
            partial(kind, weights, readers=readers),
        ]

    def outputs(self) -> Iterator[Outputs]:
        step = partial(trial.random_step, self.kind, 2, self._device)
        fp32 = trial.exact(
            self.kind, trial.random_weights(self.kind, self._device), step()
        )
        stock, ours = (trial.results(step(), arm) for arm in self._arms())
        for exact, stocks, own in zip(fp32, stock, ours, strict=True):
            yield Outputs(exact, stocks, [own])

    def arms(self, size: int) -> list[Calls]:
        """At the larger sizes, a step's states do not stay in the L2."""
        count = _CALLS if size < 16 else 1
        steps = [trial.random_step(self.kind, size, self._device) for _ in range(count)]
        stock, ours = self._arms()
        ba = steps[0].hidden.new_zeros(size, 2 * self.kind.value_heads)
        return [
            [partial(stock, n, ba) for n in steps],
            [partial(ours, n) for n in steps],
        ]

    def attach(self, member: object, speedups: Speedups | None) -> str | None:
        sizes = winning_run({m: each[0] for m, each in (speedups or {}).items()})
        for layer in self.layers:
            layer.fused_decode = FusedDecode(layer, self.kind, sizes) if sizes else None
        return f"M={sizes[0]} to {sizes[-1]}" if sizes else None
