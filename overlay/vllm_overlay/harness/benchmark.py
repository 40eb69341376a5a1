# SPDX-License-Identifier: Apache-2.0
"""What every benchmark of one patch does around its measurements."""

from collections.abc import Callable, Iterable
from pathlib import Path

from vllm_overlay.core import launch
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import results
from vllm_overlay.harness.gpu import require_gpu
from vllm_overlay.harness.tables import Table


def listing(rows: list[results.Row]) -> str:
    """Each row with all of its details."""
    names = list(dict.fromkeys(name for row in rows for name in row.details))
    lines = (
        (
            *row.case.values(),
            results.pair(row.stock_us, row.overlay_us, 2),
            f"{row.speedup:.2f}x",
            *(row.details.get(name, "") for name in names),
        )
        for row in rows
    )
    return format_table((*rows[0].case, "stock → overlay", "speed-up", *names), lines)


def run(
    patch: str,
    output: Path | None,
    measure: Callable[[str], Iterable[results.Row]],
    unit: str,
    describe: Table = listing,
    enable: Callable[[str], object] = launch.enable,
) -> list[results.Row]:
    """`measure` takes the GPU's name. Each row is saved as it comes."""
    check_writable(output)
    enable(patch)
    gpu, rows = require_gpu(), []
    for row in measure(gpu):
        rows.append(row)
        results.save(output, rows)
    if rows:
        print(f"{gpu}, {unit}.\n{describe(rows)}")
    return rows
