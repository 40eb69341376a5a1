# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.results import Row
from vllm_overlay.harness.tables import (
    Headline,
    for_each_run,
)
from vllm_overlay.suites.topk_mapper_bounds import bench


def headline(rows: list[Row]) -> Headline:
    return Headline("DeepSeek-V4", "NVIDIA, XPU*", "Fixes a read out of bounds")


TABLES = {"mapper": for_each_run(bench.describe, "mapper")}
