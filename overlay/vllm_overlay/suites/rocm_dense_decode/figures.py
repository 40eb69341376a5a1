# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.results import Row, select
from vllm_overlay.harness.tables import (
    Headline,
    card,
    for_each_run,
    newest_run,
    time_saved,
)
from vllm_overlay.suites.rocm_dense_decode import bench


def headline(rows: list[Row]) -> Headline:
    rows = newest_run(select(rows, "rocm", ratio=4))
    gain = f"{time_saved(rows, 1)} a layer ({card(rows)})"
    return Headline("DeepSeek-V4", "MI300X*, MI355X*", gain)


TABLES = {"rocm": for_each_run(bench.describe, "rocm", "rocm-gfx942")}
