# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.core.output import format_table
from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.results import Row, mean_speedup, select
from vllm_overlay.harness.tables import (
    Headline,
    card,
    for_each_run,
    newest_run,
)
from vllm_overlay.suites.dsv4_indexer import bench, whole_step
from vllm_overlay.suites.dsv4_indexer.models import DEFAULT, INDEXERS


def _indexer(rows: list[Row]) -> str:
    """The mean speed-up below 128k tokens, and from there on."""

    def cell(own: list[Row]) -> str:
        short = [row for row in own if int(row.case["tokens"]) < 131072]
        long = [row for row in own if row not in short]
        return f"{mean_speedup(short):.2f}x, {mean_speedup(long):.2f}x"

    models = {
        name: bench.by_batch(_of_model(rows, name))
        for name in map(bench.model_of, rows)
    }
    lines = ((name, *map(cell, batches.values())) for name, batches in models.items())
    names = (each.split()[-1] for each in next(iter(models.values())))
    return format_table(("model", *names), lines)


def _of_model(rows: list[Row], model: str) -> list[Row]:
    return [row for row in rows if bench.model_of(row) == model]


def headline(rows: list[Row]) -> Headline:
    fused = bench.on_route(select(rows, "indexer", rows_per_request=6), "fused")
    six = newest_run(_of_model(fused, DEFAULT))
    long = [row for row in six if int(row.case["tokens"]) >= 131072]
    gain = f"{mean_speedup(long):.2f}x the indexer from 128k tokens ({card(long)})"
    return Headline("DeepSeek-V4, V4.1, V3.2*, GLM-5", "Hopper", gain)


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
GAINS = {"dsv4-indexer": _gains}
