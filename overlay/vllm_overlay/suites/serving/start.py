# SPDX-License-Identifier: Apache-2.0
"""`bench start`: how long a server takes to start, and how large its KV cache is."""

import re
import statistics
import tempfile
import time
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import results
from vllm_overlay.harness.gpu import require_gpu
from vllm_overlay.harness.server import ARMS
from vllm_overlay.suites.serving.arms import Setup
from vllm_overlay.suites.serving.choices import ROUNDS
from vllm_overlay.suites.serving.rounds import stopping_on_sigterm

MAX_REQUESTS = 64


def bench(
    model: str, options: list[str], output: Path | None, rounds: int = ROUNDS
) -> None:
    check_writable(output)
    current_merge()
    gpu = require_gpu()
    rows = []
    with stopping_on_sigterm(), tempfile.TemporaryDirectory() as work:
        setup = Setup(model, options, MAX_REQUESTS, Path(work), shares_gpu=False)
        for cache, count in (("cold", 1), ("warm", rounds)):
            rows.append(measure(gpu, setup, cache, count))
            results.save(output, rows)
    print(f"{gpu}, stock → overlay.")
    print(describe(rows))


def measure(gpu: str, setup: Setup, cache: str, rounds: int = 1) -> results.Row:
    """A start is mostly imports, whose speed drifts. So the arms take turns."""
    turns = [{arm: _start(setup, arm) for arm in ARMS} for _ in range(rounds)]
    medians, details = {}, {}
    for arm in ARMS:
        times, sizes = zip(*(turn[arm] for turn in turns), strict=True)
        medians[arm] = statistics.median(times)
        details[arm] = {"kv_tokens": min(sizes), "rounds_us": list(map(round, times))}
    case = {"model": setup.model, "cache": cache}
    return results.Row(
        "start", case, gpu, medians["stock"], medians["overlay"], details
    )


def _start(setup: Setup, arm: str) -> tuple[float, int]:
    print(f"Starting the server for: {arm}.", flush=True)
    start = time.perf_counter()
    with setup.start(arm) as server:
        server.wait_until_ready()
        microseconds = 1e6 * (time.perf_counter() - start)
    sizes = re.findall(rb"KV cache size: ([\d,]+) tokens", server.log.read_bytes())
    if not sizes:
        raise OverlayError(
            "the server logged no size of its KV cache. Unset VLLM_LOGGING_LEVEL, and "
            "use a model that has such a cache."
        )
    return microseconds, int(sizes[-1].replace(b",", b""))


def describe(rows: list[results.Row]) -> str:
    def line(row: results.Row) -> tuple[object, ...]:
        stock, ours = (row.details[arm]["kv_tokens"] for arm in ARMS)
        return (
            *row.case.values(),
            results.pair(row.stock_us / 1e6, row.overlay_us / 1e6),
            f"{stock:,} → {ours:,} ({ours / stock - 1:+.2%})",
        )

    header = "model", "caches", "seconds to start", "tokens of KV cache"
    return format_table(header, map(line, rows))
