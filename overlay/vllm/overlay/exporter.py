# SPDX-License-Identifier: Apache-2.0
"""In the engine: the overlay's series on a port of their own.

vLLM's Rust front end exports only the series that it was built with.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import vllm.envs as envs
from vllm.logger import init_logger
from vllm.overlay import readiness, series
from vllm.overlay.paths import fast_paths

if TYPE_CHECKING:
    from prometheus_client import Metric

    from vllm.config import VllmConfig

logger = init_logger(__name__)

VARIABLE = "VLLM_OVERLAY_METRICS_ADDRESS"
# By the path that served them. None has them all.
_steps: Counter[str | None] = Counter()


def start_exporter(config: "VllmConfig", counts_steps: bool) -> None:
    """Before the model loads, so that a wrong address fails at once."""
    if not (text := os.environ.get(VARIABLE, "").strip()):
        if envs.VLLM_USE_RUST_FRONTEND:
            logger.info(
                "The Rust front end does not export the overlay's metrics. To get "
                "them on a port of their own, set %s=HOST:PORT.",
                VARIABLE,
            )
        return
    # Not sooner: its import settles whether values are shared among processes.
    from prometheus_client import CollectorRegistry, start_http_server

    host, port = _address(text)
    port += config.parallel_config.data_parallel_rank_local or 0
    registry = CollectorRegistry()
    registry.register(_Collector(config, counts_steps))
    try:
        start_http_server(port, host, registry)
    except (OSError, OverflowError) as error:
        raise ValueError(
            f"The overlay's metrics cannot listen on {host}, port {port}: {error}. "
            f"Give {VARIABLE} an address of this machine, and a free port."
        ) from None
    logger.info("The overlay's metrics are on %s, port %d.", host, port)


def count_step(paths: list[str] | None) -> None:
    """`paths` is None for a step that did not run the model."""
    if paths is not None:
        _steps.update((None, *paths))


def _address(text: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port and parts.netloc == text:
            return parts.hostname, parts.port
    raise ValueError(
        f"{VARIABLE} is {text!r}. Give it a host and a port, such as 127.0.0.1:9400."
    )


class _Collector:
    """Not gauges and counters, which several API servers would count again."""

    def __init__(self, config: "VllmConfig", counts_steps: bool) -> None:
        index = config.parallel_config.data_parallel_index
        self._engine = [config.model_config.served_model_name, str(index)]
        self._counts_steps = counts_steps

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        gauges = {
            each: GaugeMetricFamily(each.name, each.documentation, labels=each.labels)
            for each in series.GAUGES
        }
        for each, own, value in series.states(readiness.active_by_rank.copy()):
            gauges[each].add_metric([*self._engine, *own], value)
        yield from gauges.values()
        if not self._counts_steps:
            return
        steps, served = (
            CounterMetricFamily(each.name, each.documentation, labels=each.labels)
            for each in (series.STEPS, series.SERVED)
        )
        steps.add_metric(self._engine, _steps[None])
        for path in fast_paths():
            served.add_metric([*self._engine, path.name], _steps[path.name])
        yield from (steps, served)
