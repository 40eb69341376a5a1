# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.results import Row, select
from vllm_overlay.harness.tables import (
    Headline,
    card,
    for_each_run,
    newest_run,
)
from vllm_overlay.suites.context_buckets import bench


def headline(rows: list[Row]) -> Headline:
    rows = newest_run(select(rows, "buckets"))
    shares = [1 - 1 / row.speedup for row in rows if row.details["bound"]]
    gain = f"{min(shares):.1%} to {max(shares):.1%} off a short step ({card(rows)})"
    return Headline("DeepSeek-V4", "NVIDIA", gain)


TABLES = {"buckets": for_each_run(bench.describe, "buckets")}
