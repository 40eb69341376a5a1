# SPDX-License-Identifier: Apache-2.0
"""In the API server: the overlay's series on vLLM's own `/metrics`."""

import functools
import itertools
from typing import TYPE_CHECKING

from vllm.overlay import readiness
from vllm.overlay.paths import fast_paths
from vllm.overlay_envs import read_manifest

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreReadyResponse
    from vllm.v1.metrics.loggers import PrometheusStatLogger

_ENGINE = ["model_name", "engine"]
# By engine, its `readiness.active_by_rank`.
_reported: dict[int, dict[str, list[bool]]] = {}


def note_ready(response: "EngineCoreReadyResponse") -> None:
    _reported[response.data_parallel_rank] = response.fast_paths or {}


class OverlayMetrics:
    """Uses the logger's own metric classes, which under Ray Serve are Ray's."""

    def __init__(self, logger: "PrometheusStatLogger") -> None:
        self._engines = logger.per_engine_labelvalues
        self._info = logger._gauge_cls(
            name="vllm:overlay_info",
            documentation="Always 1. Its labels say which patches are applied.",
            multiprocess_mode="mostrecent",
            labelnames=[*_ENGINE, "digest", "patches"],
        )
        self._left_out = logger._gauge_cls(
            name="vllm:overlay_patch_left_out",
            documentation="1 if the patch, or one that it requires, does not fit.",
            multiprocess_mode="mostrecent",
            labelnames=[*_ENGINE, "patch", "state"],
        )
        self._active = logger._gauge_cls(
            name="vllm:overlay_fast_path_active",
            documentation="1 if the rank chose the fast path for some layer and size.",
            multiprocess_mode="mostrecent",
            labelnames=[*_ENGINE, "path", "rank"],
        )
        steps = logger._counter_cls(
            name="vllm:overlay_steps",
            documentation="Steps that ran the model, with or without a fast path.",
            labelnames=_ENGINE,
        )
        served = logger._counter_cls(
            name="vllm:overlay_fast_path_steps",
            documentation="Steps that the fast path served, graph replays included.",
            labelnames=[*_ENGINE, "path"],
        )
        self._steps = {n: steps.labels(*own) for n, own in self._engines.items()}
        self._served = functools.cache(
            lambda engine, path: served.labels(*self._engines[engine], path)
        )
        for engine, path in itertools.product(self._engines, fast_paths()):
            self._served(engine, path.name)  # Each series starts at 0.

    def publish_states(self) -> None:
        manifest = read_manifest()
        applied = manifest.get("digest", ""), ",".join(manifest.get("patches", ()))
        for engine, labels in self._engines.items():
            self._info.labels(*labels, *applied).set(1)
            for patch, state in manifest.get("left_out", {}).items():
                self._left_out.labels(*labels, patch, state).set(1)
            # An engine in this very process sends no report.
            states = readiness.active_by_rank or _reported.get(engine, {})
            for path, ranks in states.items():
                for rank, active in enumerate(ranks):
                    self._active.labels(*labels, path, str(rank)).set(int(active))

    def record(self, paths: list[str] | None, engine: int) -> None:
        """`paths` is None for a step that did not run the model."""
        if paths is not None:
            self._steps[engine].inc()
            for path in paths:
                self._served(engine, path).inc()
