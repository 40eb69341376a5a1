# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.results import Row, select
from vllm_overlay.harness.tables import (
    Headline,
    card,
    for_each_run,
    newest_run,
    time_saved,
)
from vllm_overlay.suites.msa_planner import bench


def headline(rows: list[Row]) -> Headline:
    rows = newest_run(select(rows, "planner"))
    prefills = [row for row in rows if str(row.case["name"]).startswith("prefill")]
    gain = f"{time_saved(prefills, 0)} a prefill ({card(prefills)})"
    return Headline("MiniMax-M3", "Blackwell*", gain)


def _gains(rows: list[Row]) -> list[Gain]:
    return [
        gain_of(
            row,
            f"{row.stock_us - row.overlay_us:.0f} µs less a prefill of 8k tokens",
            "MiniMax-M3's planner alone",
        )
        for row in select(rows, "planner", name="prefill-8k")
    ]


TABLES = {"planner": for_each_run(bench.describe, "planner")}
GAINS = {"msa-planner": _gains}
