# SPDX-License-Identifier: Apache-2.0
"""One model's linear layers in a process of their own, for `bench linear`."""

from pathlib import Path
from typing import Any

import torch

from vllm.config import set_current_vllm_config
from vllm.model_executor.kernels.gemv.dense import trial
from vllm.model_executor.kernels.gemv.dense.hooks import why_not_engine
from vllm.model_executor.kernels.gemv.dense.kinds import find_kinds
from vllm.overlay.timing import DISTURBED, Stopwatch
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.loading import load_model_and_config
from vllm_overlay.harness.timing import bytes_per_microsecond


class Probe:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        layers, self._config = load_model_and_config(model, **options)
        if reason := why_not_engine(self._config):
            raise OverlayError(f"there is no linear GEMV, because {reason}.")
        found = find_kinds(layers, self._config.model_config.dtype)
        self._kinds = {str(kind): (kind, each) for kind, each in found.items()}

    def kinds(self) -> list[str]:
        return list(self._kinds)

    def measure(self, name: str) -> dict[int, dict[str, Any]]:
        """By the number of tokens. No kernel is installed, so a layer is stock's."""
        kind, layers = self._kinds[name]
        kernels, stopwatch = kind.candidates(), Stopwatch()
        with torch.inference_mode(), set_current_vllm_config(self._config):
            if reason := trial.why_not_accurate(kind, layers[0], kernels):
                raise OverlayError(f"the GEMV for {kind} fails its check: {reason}.")
            times = {
                m: trial.microseconds(kind, layers, kernels, m, stopwatch)
                for m in trial.SIZES
            }
        if stopwatch.is_disturbed:
            raise OverlayError(f"{DISTURBED}. Run this on an idle one.")
        floor = round(sum(kind.stored.sizes()) / bytes_per_microsecond(), 2)
        return {
            m: {
                "us": (stock, min(ours)),
                "candidates_us": [round(us, 2) for us in ours],
                "floor_us": floor,
            }
            for m, (stock, *ours) in times.items()
        }
