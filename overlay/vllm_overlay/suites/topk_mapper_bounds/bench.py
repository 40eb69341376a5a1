# SPDX-License-Identifier: Apache-2.0
"""`bench mapper`: what the bounds checks cost DeepSeek-V4's top-k mapper."""

from functools import partial
from pathlib import Path

from vllm_overlay.core import launch
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import results
from vllm_overlay.harness.gpu import require_gpu

ROWS = (1, 16, 256)
_CALLS = 64


def bench(output: Path | None) -> None:
    check_writable(output)
    launch.enable_beside_stock("topk-mapper-bounds")
    gpu = require_gpu()
    import torch

    from vllm_overlay.harness.timing import time_captured
    from vllm_overlay.suites.topk_mapper_bounds import check as mapper

    empty = torch.zeros(1, device="cuda").zero_
    rows = []
    for model in mapper.MODELS:
        for count in ROWS:
            arguments = mapper.valid_rows(count, "cuda")
            calls = [
                partial(of(model), *arguments) for of in (mapper.stock, mapper.patched)
            ]
            if not all(map(torch.equal, *(call() for call in calls))):
                raise OverlayError(
                    f"the mapper of {model} changes valid rows. Serve with "
                    "VLLM_OVERLAY_DISABLE=topk-mapper-bounds, and report this."
                )
            stock, overlay, floor = time_captured(
                [[c] * _CALLS for c in (*calls, empty)]
            )
            case: dict[str, str | int] = {"model": model, "rows": count}
            details = {"floor_us": round(floor, 2)}
            rows.append(results.Row("mapper", case, gpu, stock, overlay, details))
    results.save(output, rows)
    print(f"{gpu}, microseconds a call.")
    print(describe(rows))


def describe(rows: list[results.Row]) -> str:
    lines = (
        (
            row.case["model"],
            row.case["rows"],
            *(
                f"{us:.2f}"
                for us in (row.stock_us, row.overlay_us, row.details["floor_us"])
            ),
        )
        for row in rows
    )
    return format_table(("model", "rows", "stock", "overlay", "floor"), lines)
