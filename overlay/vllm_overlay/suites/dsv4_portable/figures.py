# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.results import Row
from vllm_overlay.harness.tables import (
    Headline,
    for_each_run,
)
from vllm_overlay.suites.dsv4_portable import bench


def headline(rows: list[Row]) -> Headline:
    return Headline(
        "DeepSeek-V4", "A100*, L40S*", "Runs where stock cannot; experimental"
    )


TABLES = {"portable": for_each_run(bench.describe, "portable")}
