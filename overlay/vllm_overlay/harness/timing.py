# SPDX-License-Identifier: Apache-2.0
"""Time lists of GPU calls against each other, in turns and from a cold L2."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

Calls = Sequence[Callable[[], Any]]
_LAUNCH_CYCLES = 1_000_000


def capture(calls: Calls) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
    """Warm the calls up as vLLM does, and return their graph and its outputs."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [call() for call in calls]
    return graph, outputs


def time_captured(arms: Sequence[Calls]) -> list[float]:
    """Each arm's microseconds a call, as the median of CUDA graph replays."""
    return [statistics.median(times) for times in sample_captured(arms)]


def time_eager(arms: Sequence[Calls]) -> list[float]:
    """Each arm's microseconds a call, as the median of eager rounds."""
    return [statistics.median(times) for times in sample_eager(arms, rounds=21)]


def sample_captured(arms: Sequence[Calls], rounds: int = 31) -> list[list[float]]:
    """Each arm's microseconds a call, in each round of CUDA graph replays."""
    graphs = [capture(calls) for calls in arms]
    return _in_turns([[graph.replay] for graph, _ in graphs], len(arms[0]), rounds)


def sample_eager(arms: Sequence[Calls], rounds: int = 5) -> list[list[float]]:
    """The same for eager calls, with the host's launch time included."""
    # Eager calls are slow, and a few show it as well as many.
    return _in_turns([calls[:8] for calls in arms], len(arms[0][:8]), rounds)


@functools.cache
def bytes_per_microsecond() -> float:
    """The memory bandwidth that a plain elementwise kernel reaches."""
    source = torch.randn(1 << 28, device="cuda")
    (microseconds,) = time_captured([[source.neg]])
    return 2 * source.nbytes / microseconds


@functools.cache
def fp8_operations_per_microsecond() -> float:
    """What cuBLAS reaches on a large product."""
    side, one = 8192, torch.ones((), device="cuda")
    a = torch.randn(side, side, device="cuda").to(torch.float8_e4m3fn)
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
    product = functools.partial(torch._scaled_mm, a, a.T, one, one, **options)
    (microseconds,) = time_captured([[product]])
    return 2 * side**3 / microseconds


@functools.cache
def _other_data() -> torch.Tensor:
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    return torch.ones(2 * l2_bytes, dtype=torch.int32, device="cuda")


def _in_turns(arms: Sequence[Calls], count: int, rounds: int) -> list[list[float]]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    samples: list[list[float]] = [[] for _ in arms]
    for _ in range(rounds):
        for calls, times in zip(arms, samples, strict=True):
            # Evict by reading: dirty lines would be written back inside the timing.
            _other_data().max()
            # Keep the GPU busy while the host launches a graph, which takes longer
            # the more kernels it has, and would count against stock.
            if len(calls) == 1:
                torch.cuda._sleep(_LAUNCH_CYCLES)
            start.record()
            for call in calls:
                call()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1000 / count)
    return samples
