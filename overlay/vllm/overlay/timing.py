# SPDX-License-Identifier: Apache-2.0
"""Time arms of calls in turns and from a cold L2, for the tuner."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

import torch

from vllm.overlay.device import current_device

Calls = Sequence[Callable[[], object]]
# Less than this may be noise.
MIN_SPEEDUP = 1.02
DISTURBED = "other work on the GPU disturbed the timing"
_LAUNCH_CYCLES = 500_000
_TRIES = 3
# On an idle GPU, an arm's median round is within these microseconds and this factor
# of its fastest.
_JITTER, _SPREAD = 1.0, 1.15
# Together they last several of the turns that the driver gives each process.
_SLEEPS = 32


class Stopwatch:
    """For the timings of one result, which may be saved only if none was disturbed."""

    def __init__(self) -> None:
        self.is_disturbed = False

    def fastest(
        self,
        sample: Callable[[], list[list[float]]],
        less_the_first: bool = False,
        is_eager: bool = False,
    ) -> list[float]:
        """Each arm's fastest round, or NaN if no such time is possible.

        With `less_the_first`, the first arm is what the others have in common.
        Eager rounds are uneven on any host.
        """
        for _ in range(1 if self.is_disturbed else _TRIES):
            samples = sample()
            times = [min(rounds) for rounds in samples]
            if less_the_first:
                times = [each - times[0] for each in times[1:]]
            if (
                are_possible(times)
                and (is_eager or all(map(_is_steady, samples)))
                and not gpu_is_shared()
            ):
                return times
        self.is_disturbed = True
        return [each if are_possible([each]) else math.nan for each in times]


def are_possible(times: Iterable[float]) -> bool:
    return all(0 < each < math.inf for each in times)


def gpu_is_shared() -> bool:
    """Whether another process takes turns on it, which can slow every round alike."""
    if not torch.cuda.is_available():
        return False

    def sleep() -> None:
        torch.cuda._sleep(_LAUNCH_CYCLES)

    one, many = sample([[sleep], [sleep] * _SLEEPS], rounds=2)
    return min(many) > _SPREAD * min(one)


def _is_steady(rounds: list[float]) -> bool:
    limit = _SPREAD * min(rounds) + _JITTER
    return are_possible(rounds) and statistics.median(rounds) <= limit


def sample(
    arms: Sequence[Calls], rounds: int, is_eager: bool = False
) -> list[list[float]]:
    """For each arm and round, the mean microseconds of the arm's calls."""
    runs = [calls if is_eager else [_capture(calls).replay] for calls in arms]
    l2_bytes = current_device().l2_bytes
    other_data = torch.ones(l2_bytes // 2, dtype=torch.int32, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples: list[list[float]] = [[] for _ in arms]
    for _ in range(rounds):
        for calls, run, times in zip(arms, runs, samples, strict=True):
            other_data.max()
            if not is_eager:  # Or the GPU would wait while the host launches the graph.
                torch.cuda._sleep(_LAUNCH_CYCLES)
            start.record()
            for call in run:
                call()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1000 / len(calls))
    return samples


def _capture(calls: Calls) -> torch.cuda.CUDAGraph:
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph
