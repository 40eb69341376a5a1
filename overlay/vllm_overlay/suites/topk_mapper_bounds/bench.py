# SPDX-License-Identifier: Apache-2.0
"""`bench mapper`: what the bounds checks cost DeepSeek-V4's top-k mapper."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from vllm_overlay.core import launch
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness import benchmark, results

ROWS = (1, 16, 256)
_CALLS = 64


def bench(output: Path | None) -> None:
    enable, unit = launch.enable_beside_stock, "microseconds a call"
    benchmark.run("topk-mapper-bounds", output, _measure, unit, enable=enable)


def _measure(gpu: str) -> Iterator[results.Row]:
    import torch

    from vllm_overlay.harness.timing import time_captured
    from vllm_overlay.suites.topk_mapper_bounds import check as mapper

    empty = torch.zeros(1, device="cuda").zero_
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
            case = {"model": model, "rows": count}
            details = {"floor_us": round(floor, 2)}
            yield results.Row("mapper", case, gpu, stock, overlay, details)
