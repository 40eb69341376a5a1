# SPDX-License-Identifier: Apache-2.0
"""One model's MoE layers in a process of their own, for `bench moe-block`."""

import statistics
from pathlib import Path
from typing import Any

from vllm.model_executor.kernels.gemv.matrix import Stored, Unsupported
from vllm.model_executor.layers.fused_moe.dispatch.block import (
    accuracy,
    hook,
    start,
    timing,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import MlpKind
from vllm.model_executor.layers.fused_moe.dispatch.block.recognise import recognise
from vllm.model_executor.layers.fused_moe.dispatch.block.trial import Trial, trying
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.loading import load_model
from vllm_overlay.harness.timing import bytes_per_microsecond
from vllm_overlay.suites.moe_dispatch import monomoe

_ROUNDS = 31


class Probe:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        self._config = load_model(model, **options)
        runners = hook.moe_runners(self._config)
        try:
            recognise(runners[0])
        except Unsupported as reason:
            raise OverlayError(f"there is no fused block, because {reason}.") from None
        (self._blocks,) = start.find_blocks(runners).values()

    def prepare(self, sizes: list[int]) -> None:
        """Check the outputs, and have both arms compile what they need."""
        start.compile_block(self._blocks[0].kind)
        with trying(self._config):
            if reason := accuracy.why_not_accurate(self._blocks[0]):
                raise OverlayError(f"the fused block fails its check: {reason}.")
            for tokens in sizes:
                Trial.make(self._blocks[0], tokens, seed=0).unfused()

    def measure(self, tokens: int) -> dict[str, Any]:
        block = self._blocks[0]
        with trying(self._config):
            arms = Trial.unfused, Trial.fused
            samples = timing.sample(self._blocks, tokens, arms, _ROUNDS)
            trials = timing.trials(self._blocks, tokens)
            floor = (
                statistics.mean(map(_weight_bytes, trials)) / bytes_per_microsecond()
            )
            rival = monomoe.microseconds(trials, _ROUNDS)
        return ({"monomoe_us": rival} if rival else {}) | {
            "us": [statistics.median(times) for times in samples],
            "format": block.kind.format,
            "stock": type(block.runner._quant_method.moe_kernel.fused_experts).__name__,
            "floor_us": round(floor, 1),
        }


def _weight_bytes(trial: Trial) -> int:
    def size(*matrices: Stored | None) -> int:
        return sum(sum(each.sizes()) for each in matrices if each)

    def of(mlp: MlpKind | None) -> int:
        return size(mlp.up, mlp.down) if mlp else 0

    kind, experts = trial.block.kind, len(trial.stock_routes()[1].unique())
    return experts * of(kind.routed) + of(kind.shared) + size(kind.gate)
