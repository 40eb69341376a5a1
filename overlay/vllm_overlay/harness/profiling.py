# SPDX-License-Identifier: Apache-2.0
"""See what a server runs on the GPU, graph replays included."""

import gzip
import json
import math
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.server import Server

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


def profiler_option(traces: Path) -> str:
    """The option that the server must be started with."""
    config = {
        "profiler": "torch",
        "torch_profiler_dir": str(traces),
        "torch_profiler_with_stack": False,
        "torch_profiler_dump_cuda_time_total": False,
        "ignore_frontend": True,
    }
    return f"--profiler-config={json.dumps(config)}"


@dataclass
class Trace:
    # Each rank's kernels, copies and fills, as events of Chrome's trace format.
    ranks: list[list[dict[str, Any]]] = field(default_factory=list)

    def launches(self) -> Counter[str]:
        """By the kernel's name."""
        events = (event for rank in self.ranks for event in rank)
        return Counter(each["name"] for each in events if each["cat"] == "kernel")

    def busy_us(self) -> float:
        """Of the least busy rank, since the others wait for it inside collectives."""
        return min(map(_covered, self.ranks))


def _covered(events: list[dict[str, Any]]) -> float:
    """Kernels overlap, on several streams or when one starts early."""
    total, reached = 0.0, -math.inf
    for start, end in sorted((each["ts"], each["ts"] + each["dur"]) for each in events):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


@contextmanager
def profiled(server: Server, traces: Path) -> Iterator[Trace]:
    """The trace is filled when the block ends."""
    trace = Trace()
    server.post("/start_profile", {})
    yield trace
    server.post("/stop_profile", {})
    for file in traces.rglob("*.json.gz"):
        events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
        if on_gpu := [each for each in events if each.get("cat") in _ON_GPU]:
            trace.ranks.append(on_gpu)
    shutil.rmtree(traces, ignore_errors=True)
    if not trace.launches():
        raise OverlayError(
            "the profiler saw no GPU kernel, so nothing shows what ran there. Stop "
            "other profilers, and pass no --profiler-config."
        )
