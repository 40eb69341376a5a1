# SPDX-License-Identifier: Apache-2.0
"""Rewrite the tables in the docs from the rows in `docs/results/`.

python -m vllm_overlay.bench.report
"""

import re
import statistics
from collections.abc import Callable
from pathlib import Path

from vllm_overlay.bench import results
from vllm_overlay.bench.imports import BUDGET_MS
from vllm_overlay.bench.results import Row
from vllm_overlay.output import format_table, write_atomically
from vllm_overlay.series import Series

PAGES = ("README.md", "docs/performance.md")
_REGION = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def render(page: str, root: Path) -> str:
    """Return the page with each marked table made anew."""
    files = sorted((root / "docs/results").glob("*.json"), reverse=True)
    rows = [row for file in files for row in results.load(file)]
    return _REGION.sub(
        lambda region: f"{region[1]}{_TABLES[region[2]](rows)}\n{region[3]}",
        (root / page).read_text(),
    )


def _headline(rows: list[Row]) -> str:
    lines = []
    for row in _select(rows, "serve", batch=1):
        calls = [each for each in _select(rows, "moe", m=1) if each.gpu == row.gpu]
        rates = f"{1e6 / row.stock_us:.0f} → {1e6 / row.overlay_us:.0f}"
        lines.append((row.gpu, _mean(calls), f"{rates} ({row.speedup - 1:+.0%})"))
    header = ("GPU", "MoE call, one token", "Qwen3-30B-A3B-FP8, tokens a second")
    return format_table(header, lines)


def _moe(rows: list[Row]) -> str:
    rows = _select(rows, "moe")
    sizes = list(dict.fromkeys(row.case["m"] for row in rows))
    sections = []
    for gpu in dict.fromkeys(row.gpu for row in rows):
        own = [row for row in rows if row.gpu == gpu]
        lines = [
            (shape, *(_pair(row) for row in _select(own, "moe", shape=shape)))
            for shape in dict.fromkeys(row.case["shape"] for row in own)
        ]
        lines.append(("speed-up", *(_mean(_select(own, "moe", m=m)) for m in sizes)))
        table = format_table(("shape", *(f"M={m}" for m in sizes)), lines)
        sections.append(f"### {gpu}\n\n{table}")
    return "\n\n".join(sections)


def _serve(rows: list[Row]) -> str:
    lines = (
        (
            row.gpu,
            *row.case.values(),
            f"{row.stock_us / 1000:.2f}",
            f"{row.overlay_us / 1000:.2f}",
            f"{row.speedup:.2f}x",
        )
        for row in _select(rows, "serve")
    )
    header = ("GPU", "model", "batch", "stock, ms", "overlay, ms", "speed-up")
    return format_table(header, lines)


def _import(rows: list[Row]) -> str:
    lines = (
        (cache, f"{(row.overlay_us - row.stock_us) / 1000:.0f}", budget)
        for cache, budget in BUDGET_MS.items()
        for row in _select(rows, "import", cache=cache)
    )
    return format_table(("cache", "added, ms", "budget, ms"), lines)


def _select(rows: list[Row], area: str, **case: object) -> list[Row]:
    return [
        row for row in rows if row.area == area and case.items() <= row.case.items()
    ]


def _pair(row: Row) -> str:
    return f"{row.stock_us:.1f} → {row.overlay_us:.1f}"


def _mean(rows: list[Row]) -> str:
    return f"{statistics.geometric_mean(row.speedup for row in rows):.2f}x"


_TABLES: dict[str, Callable[[list[Row]], str]] = {
    "headline": _headline,
    "moe": _moe,
    "serve": _serve,
    "import": _import,
}

if __name__ == "__main__":
    project = Series.default().overlay.parent
    for name in PAGES:
        write_atomically(project / name, render(name, project).encode())
