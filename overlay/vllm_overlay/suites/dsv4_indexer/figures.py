# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.core.output import format_table
from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.plots import png
from vllm_overlay.harness.results import Row, mean_speedup, pair, select
from vllm_overlay.harness.tables import (
    Headline,
    card,
    for_each_run,
    newest_run,
)
from vllm_overlay.suites.dsv4_indexer import bench, whole_step
from vllm_overlay.suites.dsv4_indexer.models import DEFAULT, INDEXERS


def _indexer(rows: list[Row]) -> str:
    """A table for each model, since their contexts differ."""
    models = dict.fromkeys(map(bench.model_of, rows))
    return "\n\n".join(_table(_of_model(rows, model)) for model in models)


def _of_model(rows: list[Row], model: str) -> list[Row]:
    return [row for row in rows if bench.model_of(row) == model]


def _table(rows: list[Row]) -> str:
    lengths = sorted({row.case["tokens"] for row in rows})
    lines = (
        (
            name,
            *(pair(row.stock_us, row.overlay_us) for row in cells),
            f"{mean_speedup(cells):.2f}x",
        )
        for name, cells in bench.by_batch(rows).items()
    )
    return format_table(("batch", *(f"{n:,}" for n in lengths), "speed-up"), lines)


def headline(rows: list[Row]) -> Headline:
    fused = bench.on_route(select(rows, "indexer", rows_per_request=6), "fused")
    six = newest_run(_of_model(fused, DEFAULT))
    long = [row for row in six if int(row.case["tokens"]) >= 131072]
    gain = f"{mean_speedup(long):.2f}x the indexer from 128k tokens ({card(long)})"
    return Headline("DeepSeek-V4, V4.1, V3.2*, GLM-5", "Hopper", gain)


def draw_tiled(rows: list[Row]) -> bytes:
    """The tiled indexer's time per key at each context length, as a PNG."""
    return png(bench.time_per_key(bench.on_route(rows, "tiled")))


def _gains(rows: list[Row]) -> list[Gain]:
    fused = select(bench.on_route(rows, "fused"), "indexer", requests=1, tokens=131072)
    return [
        gain_of(
            row,
            f"{row.speedup:.2f}x the indexer for one request of 128k tokens",
            bench.model_of(row),
            indexer="{}x{}".format(*INDEXERS[bench.model_of(row)]),
            speculates=str(row.case["rows_per_request"] != 1),
        )
        for row in fused
    ]


_fused = for_each_run(_indexer, "indexer")
TABLES = {
    "indexer": lambda rows: _fused(bench.on_route(rows, "fused")),
    "indexer-step": for_each_run(whole_step.describe, "indexer-step"),
}
PLOTS = {"docs/tiled.png": draw_tiled}
GAINS = {"dsv4-indexer": _gains}
