# SPDX-License-Identifier: Apache-2.0
"""Each table of the docs, from benchmark rows."""

import statistics
from collections.abc import Callable
from functools import partial

from vllm_overlay.bench import indexer, mapper, planner, rocm
from vllm_overlay.bench.imports import BUDGET_MS
from vllm_overlay.bench.results import Row, pair
from vllm_overlay.output import format_table


def select(rows: list[Row], area: str, **case: object) -> list[Row]:
    return [
        row for row in rows if row.area == area and case.items() <= row.case.items()
    ]


def mean_speedup(rows: list[Row]) -> float:
    return statistics.geometric_mean(row.speedup for row in rows)


def _headline(rows: list[Row]) -> str:
    lines = []
    for gpu in dict.fromkeys(row.gpu for row in select(rows, "moe")):
        own = [row for row in rows if row.gpu == gpu]
        calls = f"{mean_speedup(select(own, 'moe', m=1)):.2f}x"
        lines.append(("MoE call, one token", calls, gpu))
        for row in select(own, "serve", batch=1):
            rates = f"{1e6 / row.stock_us:.0f} → {1e6 / row.overlay_us:.0f} tokens/s"
            what = f"Serving `{row.case['model']}`, batch 1"
            lines.append((what, f"{rates} ({row.speedup - 1:+.0%})", gpu))
        verifiers = select(own, "indexer", rows_per_request=6)
        if long := [row for row in verifiers if int(row.case["tokens"]) >= 131072]:
            what = "DeepSeek-V4 indexer, six rows, from 128k tokens"
            lines.append((what, f"{mean_speedup(long):.2f}x", gpu))
        for name in ("prefill-8k", "prefill-64"):
            for row in select(own, "planner", name=name):
                saved = f"{row.stock_us - row.overlay_us:.0f} µs saved a step"
                lines.append((f"MiniMax-M3 planner, `{name}`", saved, gpu))
    return format_table(("What", "Against stock", "GPU"), lines)


def _moe(area: str, rows: list[Row]) -> str:
    sizes = list(dict.fromkeys(row.case["m"] for row in rows))
    lines = [
        (
            shape,
            *(pair(r.stock_us, r.overlay_us) for r in select(rows, area, shape=shape)),
        )
        for shape in dict.fromkeys(row.case["shape"] for row in rows)
    ]
    means = (f"{mean_speedup(select(rows, area, m=m)):.2f}x" for m in sizes)
    header = ("shape", *(f"M={m}" for m in sizes))
    return format_table(header, [*lines, ("speed-up", *means)])


def _indexer(rows: list[Row]) -> str:
    lengths = sorted({row.case["tokens"] for row in rows})
    lines = (
        (
            name,
            *(pair(row.stock_us, row.overlay_us) for row in cells),
            f"{mean_speedup(cells):.2f}x",
        )
        for name, cells in indexer.by_batch(rows).items()
    )
    return format_table(("batch", *(f"{n:,}" for n in lengths), "speed-up"), lines)


def _serve(rows: list[Row]) -> str:
    lines = (
        (
            row.gpu,
            row.case["model"],
            row.case["batch"],
            f"{row.stock_us / 1000:.2f}",
            f"{row.overlay_us / 1000:.2f}",
            f"{row.speedup:.2f}x",
        )
        for row in select(rows, "serve")
    )
    header = ("GPU", "model", "batch", "stock, ms", "overlay, ms", "speed-up")
    return format_table(header, lines)


def _import(rows: list[Row]) -> str:
    lines = (
        (cache, f"{(row.overlay_us - row.stock_us) / 1000:.0f}", budget)
        for cache, budget in BUDGET_MS.items()
        for row in select(rows, "import", cache=cache)
    )
    return format_table(("cache", "added, ms", "budget, ms"), lines)


def _for_each_gpu(area: str, table: Callable[[list[Row]], str], rows: list[Row]) -> str:
    rows = select(rows, area)
    return "\n\n".join(
        f"### {gpu}\n\n{table([row for row in rows if row.gpu == gpu])}"
        for gpu in dict.fromkeys(row.gpu for row in rows)
    )


TABLES: dict[str, Callable[[list[Row]], str]] = {
    "headline": _headline,
    "serve": _serve,
    "import": _import,
    **{
        area: partial(_for_each_gpu, area, partial(_moe, area))
        for area in ("moe", "moe-eager", "moe-retuned")
    },
    "indexer": partial(_for_each_gpu, "indexer", _indexer),
    "planner": partial(_for_each_gpu, "planner", planner.describe),
    "rocm": partial(_for_each_gpu, "rocm", rocm.describe),
    "mapper": partial(_for_each_gpu, "mapper", mapper.describe),
}
