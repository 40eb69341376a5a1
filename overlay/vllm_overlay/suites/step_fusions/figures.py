# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.core.output import format_table
from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.results import Row, pair, select
from vllm_overlay.harness.tables import Headline, card, for_each_run, newest_run


def _own(rows: list[Row]) -> list[Row]:
    return select(rows, "patches", patch="step-fusions")


def _text(row: Row) -> str:
    return f"{row.speedup:.2f}x a one-token step, beside the other patches"


def _table(rows: list[Row]) -> str:
    def line(row: Row) -> tuple[object, ...]:
        times = pair(row.stock_us / 1000, row.overlay_us / 1000, 2)
        return row.case["model"], times, f"{row.speedup:.2f}x"

    return format_table(("model", "ms a token", "speed-up"), map(line, _own(rows)))


def headline(rows: list[Row]) -> Headline:
    row = newest_run(_own(rows))[0]
    return Headline(
        "Most", "Hopper", f"{row.speedup:.2f}x an INT4 step ({card([row])})"
    )


def _gains(rows: list[Row]) -> list[Gain]:
    return [gain_of(row, _text(row), row.case["model"]) for row in _own(rows)]


TABLES = {"fusions": for_each_run(_table, "patches")}
GAINS = {"step-fusions": _gains}
