# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.harness.results import Row
from vllm_overlay.harness.tables import (
    Headline,
    speedups,
)


def headline(rows: list[Row]) -> Headline:
    return Headline("DeepSeek-V4", "NVIDIA, XPU*", "Fixes a read out of bounds")


TABLES = {"mapper": speedups("mapper", "model", "rows", "rows={}")}
