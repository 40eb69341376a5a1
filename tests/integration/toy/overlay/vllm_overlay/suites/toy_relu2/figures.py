# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.core.output import format_table
from vllm_overlay.harness.results import Row, mean_speedup, pair, select
from vllm_overlay.harness.tables import Headline, for_each_run


def _times(rows: list[Row]) -> str:
    lines = ((row.case["calls"], pair(row.stock_us, row.overlay_us)) for row in rows)
    return format_table(("calls", "µs"), lines)


def headline(rows: list[Row]) -> Headline:
    return Headline("None", "None", f"{mean_speedup(select(rows, 'toy')):.2f}x")


TABLES = {"toy": for_each_run(_times, "toy")}
