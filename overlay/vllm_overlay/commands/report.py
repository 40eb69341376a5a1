# SPDX-License-Identifier: Apache-2.0
"""Rewrite the tables and the plots in the docs from the rows in `docs/results/`.

python -m vllm_overlay.commands.report
"""

import io
import re
from pathlib import Path
from typing import Any

from vllm_overlay.suites.dsv4_indexer import bench as indexer
from vllm_overlay.harness import results
from vllm_overlay.harness.results import mean_speedup, select
from vllm_overlay.harness.tables import TABLES
from vllm_overlay.core.output import write_atomically
from vllm_overlay.core.series import Series

PAGES = ("README.md", "docs/performance.md")
PLOT = "docs/moe.png"
TILED_PLOT = "docs/tiled.png"
_REGION = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def recorded(root: Path) -> list[results.Row]:
    files = sorted((root / "docs/results").glob("*.json"), reverse=True)
    return [row for file in files for row in results.load(file)]


def render(page: str, root: Path) -> str:
    """Return the page with each marked table made anew."""
    rows = recorded(root)
    return _REGION.sub(
        lambda region: f"{region[1]}{TABLES[region[2]](rows)}\n{region[3]}",
        (root / page).read_text(),
    )


def draw(rows: list[results.Row]) -> bytes:
    """The MoE call's speed-up at each M, as a PNG."""
    from matplotlib.figure import Figure

    rows = select(rows, "moe")
    sizes = sorted({row.case["m"] for row in rows})
    figure = Figure(figsize=(6, 2.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    for gpu in dict.fromkeys(row.gpu for row in rows):
        own = [row for row in rows if row.gpu == gpu]
        speedups = [mean_speedup(select(own, "moe", m=m)) for m in sizes]
        axes.plot(list(map(str, sizes)), speedups, "o-", label=gpu)
    axes.axhline(1, color="grey", linestyle="--", label="stock")
    axes.set(xlabel="tokens in a call", ylabel="speed-up, geometric mean")
    axes.set_title("One block-FP8 MoE call, over five shapes")
    axes.legend()
    return _png(figure)


def draw_tiled(rows: list[results.Row]) -> bytes:
    """The tiled indexer's time per key at each context length, as a PNG."""
    return _png(indexer.time_per_key(indexer.on_route(rows, "tiled")))


def _png(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", metadata={"Software": None})
    return image.getvalue()


if __name__ == "__main__":
    project = Series.default().overlay.parent
    for name in PAGES:
        write_atomically(project / name, render(name, project).encode())
    write_atomically(project / PLOT, draw(recorded(project)))
    write_atomically(project / TILED_PLOT, draw_tiled(recorded(project)))
