# SPDX-License-Identifier: Apache-2.0
"""One model's linear layers in a process of their own, for `bench linear`."""

from pathlib import Path
from typing import Any

from vllm.model_executor.kernels.gemv.dense.tuning import offer
from vllm.overlay import tuner
from vllm.overlay.device import current_device
from vllm.overlay.timing import DISTURBED, Stopwatch
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.loading import load_model_and_config, refusing
from vllm_overlay.harness.timing import bytes_per_microsecond


class Probe:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        layers, self._config = load_model_and_config(model, **options)
        with refusing("there is no linear GEMV"):
            found = offer(self._config, layers, current_device())
        self._kinds = {str(each.kind): each for each in found}

    def kinds(self) -> list[str]:
        return list(self._kinds)

    def measure(self, name: str) -> dict[int, dict[str, Any]]:
        """By the number of tokens. No kernel is installed, so a layer is stock's."""
        layers, stopwatch = self._kinds[name], Stopwatch()
        with (
            tuner.trying(self._config),
            refusing(f"the GEMV for {name} fails its check"),
        ):
            tuner.check(layers)
            times = {m: tuner.microseconds(layers, m, stopwatch) for m in layers.sizes}
        if stopwatch.is_disturbed:
            raise OverlayError(f"{DISTURBED}. Run this on an idle one.")
        floor = round(sum(layers.kind.stored.sizes()) / bytes_per_microsecond(), 2)
        return {
            m: {
                "us": (stock, min(ours)),
                "candidates_us": [round(us, 2) for us in ours],
                "floor_us": floor,
            }
            for m, (stock, *ours) in times.items()
        }
