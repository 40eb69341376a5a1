# SPDX-License-Identifier: Apache-2.0
"""In the API server: the overlay's series on vLLM's own `/metrics`."""

import functools
import itertools
from typing import TYPE_CHECKING

from vllm.overlay import readiness, series
from vllm.overlay.paths import fast_paths

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreReadyResponse
    from vllm.v1.metrics.loggers import PrometheusStatLogger

# By engine, its `readiness.active_by_rank`.
_reported: dict[int, dict[str, list[bool]]] = {}


def note_ready(response: "EngineCoreReadyResponse") -> None:
    _reported[response.data_parallel_rank] = response.fast_paths or {}


class OverlayMetrics:
    """Uses the logger's own metric classes, which under Ray Serve are Ray's."""

    def __init__(self, logger: "PrometheusStatLogger") -> None:
        self._engines = logger.per_engine_labelvalues
        self._gauges = {
            each: logger._gauge_cls(
                name=each.name,
                documentation=each.documentation,
                multiprocess_mode="mostrecent",
                labelnames=each.labels,
            )
            for each in series.GAUGES
        }
        steps, served = (
            logger._counter_cls(
                name=each.name, documentation=each.documentation, labelnames=each.labels
            )
            for each in (series.STEPS, series.SERVED)
        )
        self._steps = {n: steps.labels(*own) for n, own in self._engines.items()}
        self._served = functools.cache(
            lambda engine, path: served.labels(*self._engines[engine], path)
        )
        for engine, path in itertools.product(self._engines, fast_paths()):
            self._served(engine, path.name)  # Each series starts at 0.

    def publish_states(self) -> None:
        for engine, labels in self._engines.items():
            # An engine in this very process sends no report.
            active = readiness.active_by_rank or _reported.get(engine, {})
            for each, own, value in series.states(active):
                self._gauges[each].labels(*labels, *own).set(value)

    def record(self, paths: list[str] | None, engine: int) -> None:
        """`paths` is None for a step that did not run the model."""
        if paths is not None:
            self._steps[engine].inc()
            for path in paths:
                self._served(engine, path).inc()
