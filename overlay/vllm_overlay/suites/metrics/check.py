# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `metrics`."""

from collections.abc import Iterator
from unittest import mock

from prometheus_client import REGISTRY

from vllm.overlay import usage
from vllm.overlay.paths import fast_paths
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm_overlay.harness.finding import Finding
from vllm_overlay.suites.context_buckets.graphs import engine_config, graph_manager


def findings() -> Iterator[Finding]:
    """From vLLM's replay to its Prometheus logger, for graphs that launch nothing."""
    config, path = engine_config(), fast_paths()[0]
    manager, logger = graph_manager(config), PrometheusStatLogger(config)
    ours, stock = (manager.dispatch(size, size, 1, 0) for size in (1, 2))
    with mock.patch("torch.cuda.is_current_stream_capturing", lambda: True):
        for graph in usage.recording(manager, (ours, stock)):
            manager.graphs[graph] = mock.Mock()
            if graph is ours:
                path.count("check")
    for graph in (ours, stock, ours):
        usage.note_step()
        CudaGraphManager.run_fullgraph(manager, graph)
        logger.record(SchedulerStats(fast_paths=usage.paths_of_step()), None)
    engine = {"model_name": config.model_config.served_model_name, "engine": "0"}
    counted = REGISTRY.get_sample_value(
        "vllm:overlay_fast_path_steps_total", engine | {"path": path.name}
    )
    what = "steps counted, when 2 of 3 replays hold a fast path"
    yield Finding(what, "none", f"{counted or 0:.0f}", counted == 2)
