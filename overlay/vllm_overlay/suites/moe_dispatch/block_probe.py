# SPDX-License-Identifier: Apache-2.0
"""One model's MoE layers in a process of their own, for `bench moe-block`."""

import statistics
from pathlib import Path
from typing import Any

from vllm.model_executor.kernels.gemv.matrix import Stored
from vllm.model_executor.layers.fused_moe.dispatch.block import start, tuning
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import MlpKind
from vllm.model_executor.layers.fused_moe.dispatch.block.recognise import recognise
from vllm.model_executor.layers.fused_moe.dispatch.block.trial import Trial
from vllm.overlay import timing, tuner
from vllm.overlay.device import current_device
from vllm_overlay.harness.loading import load_model, refusing
from vllm_overlay.harness.timing import bytes_per_microsecond
from vllm_overlay.suites.moe_dispatch import monomoe

_ROUNDS = 31


class Probe:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        self._config = load_model(model, **options)
        runners = start.moe_runners(self._config)
        with refusing("there is no fused block"):
            recognise(runners[0])
        (self._blocks,) = tuning.find_blocks(runners, current_device())

    def prepare(self, sizes: list[int]) -> None:
        """Check the outputs, and have both arms compile what they need."""
        with tuner.trying(self._config), refusing("the fused block fails its check"):
            tuner.check(self._blocks)
            for tokens in sizes:
                Trial.make(self._blocks.first, tokens, seed=0).unfused()

    def measure(self, tokens: int) -> dict[str, Any]:
        with tuner.trying(self._config):
            samples = timing.sample(self._blocks.arms(tokens), _ROUNDS)
            trials = self._blocks.trials(tokens)
            floor = (
                statistics.mean(map(_weight_bytes, trials)) / bytes_per_microsecond()
            )
            rival = monomoe.microseconds(trials, _ROUNDS)
        stock, *ours = map(statistics.median, samples)
        return ({"monomoe_us": rival} if rival else {}) | {
            "us": [stock, min(ours)],
            "format": self._blocks.kind.format,
            "stock": self._blocks.backend(),
            "floor_us": round(floor, 1),
        }


def _weight_bytes(trial: Trial) -> int:
    def size(*matrices: Stored | None) -> int:
        return sum(sum(each.sizes()) for each in matrices if each)

    def of(mlp: MlpKind | None) -> int:
        return size(mlp.up, mlp.down) if mlp else 0

    kind, experts = trial.block.kind, len(trial.stock_routes()[1].unique())
    return experts * of(kind.routed) + of(kind.shared) + size(kind.gate)
