# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

import statistics

from vllm_overlay.harness.gains import Gain, gain_of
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
    gain = f"{statistics.mean(shares):.1%} off a short step ({card(rows)})"
    return Headline("DeepSeek-V4, V4.1, V3.2*, GLM-5", "NVIDIA", gain)


def _gains(rows: list[Row]) -> list[Gain]:
    return [
        gain_of(
            row,
            f"{1 - 1 / row.speedup:.1%} off a step at batch 1 and 1,024 tokens",
            "v4-flash",
        )
        for row in select(rows, "buckets", batch=1, tokens=1024)
    ]


TABLES = {"buckets": for_each_run(bench.describe, "buckets")}
GAINS = {"context-buckets": _gains}
