# SPDX-License-Identifier: Apache-2.0
"""Each table of the docs, from benchmark rows."""

from collections.abc import Callable
from functools import partial

from vllm_overlay.suites.context_buckets import bench as buckets
from vllm_overlay.harness import headline
from vllm_overlay.suites.dsv4_indexer import bench as indexer
from vllm_overlay.suites.topk_mapper_bounds import bench as mapper
from vllm_overlay.suites.msa_planner import bench as planner
from vllm_overlay.suites.dsv4_portable import bench as portable
from vllm_overlay.suites.rocm_dense_decode import bench as rocm
from vllm_overlay.suites.overlay_hooks.bench import BUDGET_MS
from vllm_overlay.harness.results import Row, mean_speedup, pair, select
from vllm_overlay.core.output import format_table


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
    rows = indexer.on_route(rows, "fused")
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
    def line(row: Row) -> tuple[object, ...]:
        stock, overlay = row.details["stock"], row.details["overlay"]
        gain = overlay["tokens_per_second"] / stock["tokens_per_second"] - 1
        return (
            *row.case.values(),
            pair(stock["tokens_per_second"], overlay["tokens_per_second"]),
            f"{gain:+.1%}",
            pair(row.stock_us / 1000, row.overlay_us / 1000, 2),
            pair(stock["first_token_us"] / 1000, overlay["first_token_us"] / 1000, 0),
            pair(stock["gpu_busy_percent"], overlay["gpu_busy_percent"], 0),
            f"{overlay['experts_touched']:.0f}",
            overlay["moe_calls"].get("gemv", 0),
        )

    header = (
        *("model", "batch", "tokens a second", "gain", "ms a token"),
        *("first token, ms", "GPU busy, %", "experts a step", "GEMV calls"),
    )
    return format_table(header, map(line, rows))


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
    "headline": headline.describe,
    "serve": partial(_for_each_gpu, "serve", _serve),
    "import": _import,
    **{
        area: partial(_for_each_gpu, area, partial(_moe, area))
        for area in ("moe", "moe-eager", "moe-retuned")
    },
    "indexer": partial(_for_each_gpu, "indexer", _indexer),
    "buckets": partial(_for_each_gpu, "buckets", buckets.describe),
    "portable": partial(_for_each_gpu, "portable", portable.describe),
    "planner": partial(_for_each_gpu, "planner", planner.describe),
    "rocm": partial(_for_each_gpu, "rocm", rocm.describe),
    "mapper": partial(_for_each_gpu, "mapper", mapper.describe),
}
