# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.models import DIMENSIONS, expert_shape
from vllm_overlay.harness.results import Row, mean_speedup, select
from vllm_overlay.harness.tables import Headline, card, newest_run, speedups


def _typical(rows: list[Row]) -> list[Row]:
    rows = newest_run(select(rows, "attention", batch=1, tokens=4096))
    return [row for row in rows if row.case["model"] in DIMENSIONS]


def headline(rows: list[Row]) -> Headline:
    rows = _typical(rows)
    gain = f"{mean_speedup(rows):.2f}x attention on 4096 tokens ({card(rows)})"
    return Headline("Grouped-query", "Hopper", gain)


def _gains(rows: list[Row]) -> list[Gain]:
    def gain(row: Row) -> Gain:
        model = str(row.case["model"])
        text = f"{row.speedup:.2f}x attention for one request of 4096 tokens"
        return gain_of(row, text, model, expert_shape(model))

    return list(map(gain, _typical(rows)))


_table = speedups("attention", "model", "tokens", "{} tokens")
TABLES = {"attention": lambda rows: _table(select(rows, "attention", batch=1))}
GAINS = {"decode-attention": _gains}
