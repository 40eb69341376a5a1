# SPDX-License-Identifier: Apache-2.0
"""What the docs show of this suite's saved rows."""

from vllm_overlay.core.output import format_table
from vllm_overlay.harness.results import Row, select
from vllm_overlay.suites.overlay_hooks import bench


def _import(rows: list[Row]) -> str:
    lines = (
        (cache, f"{(row.overlay_us - row.stock_us) / 1000:.0f}", budget)
        for cache, budget in bench.BUDGET_MS.items()
        for row in select(rows, "import", cache=cache)
    )
    return format_table(("cache", "added, ms", "budget, ms"), lines)


TABLES = {"import": _import}
