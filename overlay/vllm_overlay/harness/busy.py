# SPDX-License-Identifier: Apache-2.0
"""The GPU's time for eager work, without the gaps in which it waits for the host."""

from collections.abc import Callable, Iterable

import torch
from torch.profiler import ProfilerActivity, profile

from vllm_overlay.core.errors import OverlayError


def time_busy(call: Callable[[], object]) -> float:
    """The microseconds in which a kernel or copy of `call` runs, on any stream."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    spans = [
        (event.time_range.start, event.time_range.end)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    if not spans:
        raise OverlayError("the profiler saw no GPU kernel. Stop other profilers.")
    return covered(spans)


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the union of spans, each given by its start and its end."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        if end > reached:
            total += end - max(start, reached)
            reached = end
    return total
