# SPDX-License-Identifier: Apache-2.0
"""Count the GPU kernels that a server launches, graph replays included."""

import gzip
import json
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.server import Server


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


@contextmanager
def kernel_launches(server: Server, traces: Path) -> Iterator[Counter[str]]:
    """The counter is filled, by kernel name, when the block ends."""
    launches: Counter[str] = Counter()
    server.post("/start_profile", {})
    yield launches
    server.post("/stop_profile", {})
    launches.update(
        event["name"]
        for trace in traces.rglob("*.json.gz")
        for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        if event.get("cat") == "kernel"
    )
    shutil.rmtree(traces, ignore_errors=True)
    if not launches:
        raise OverlayError(
            "the profiler saw no GPU kernel, so nothing shows which backend ran. Stop "
            "other profilers, and pass no --profiler-config."
        )
