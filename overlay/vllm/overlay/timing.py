# SPDX-License-Identifier: Apache-2.0
"""Time CUDA graphs in turns and from a cold L2, for calibration at start-up."""

from collections.abc import Callable, Sequence

import torch

# Less than this may be noise.
MIN_SPEEDUP = 1.02
_LAUNCH_CYCLES = 500_000


def sample_in_graphs(
    arms: Sequence[Sequence[Callable[[], object]]], rounds: int
) -> list[list[float]]:
    """For each arm and round, the mean microseconds of the arm's calls."""
    graphs = [_capture(calls) for calls in arms]
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    other_data = torch.ones(l2_bytes // 2, dtype=torch.int32, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples: list[list[float]] = [[] for _ in arms]
    for _ in range(rounds):
        for calls, graph, times in zip(arms, graphs, samples, strict=True):
            other_data.max()
            # The GPU would otherwise wait while the host launches the graph.
            torch.cuda._sleep(_LAUNCH_CYCLES)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1000 / len(calls))
    return samples


def _capture(calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph
