# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.gains import Gain, gain_of
from vllm_overlay.harness.results import Row, select
from vllm_overlay.harness.tables import (
    Headline,
    card,
    newest_run,
    speedups,
    time_saved,
)


def headline(rows: list[Row]) -> Headline:
    rows = newest_run(select(rows, "rocm", ratio=4))
    gain = f"{time_saved(rows, 1)} a layer ({card(rows)})"
    return Headline("DeepSeek-V4", "MI300X*, MI355X*", gain)


def _gains(rows: list[Row]) -> list[Gain]:
    return [
        gain_of(
            row,
            f"{row.stock_us - row.overlay_us:.1f} µs less a layer for one token",
            "v4-flash's attention alone",
        )
        for row in select(rows, "rocm", ratio=4, rows=1)
    ]


TABLES = {"rocm": speedups("rocm", "ratio", "rows", "rows={}")}
GAINS = {"rocm-dense-decode": _gains}
