# SPDX-License-Identifier: Apache-2.0
"""`bench indexer`: scoring plus top-k for one layer, through `sparse_attn_indexer`."""

import os
from functools import partial
from pathlib import Path

from vllm_overlay import launch
from vllm_overlay.bench import results
from vllm_overlay.errors import OverlayError
from vllm_overlay.gpu import require_gpu
from vllm_overlay.output import check_writable, format_table

# Requests, and the rows of each.
BATCHES = ((1, 1), (1, 6), (8, 6), (32, 1))
TOKENS = (1024, 4096, 16384, 32768, 131072, 287077, 1048576)
_CALLS = 8
# Calls that take turns over this much of the cache never find their keys in the L2.
_COLD_BYTES = 256 << 20
_KEY_BYTES = 132


def bench(
    output: Path | None,
    batches: list[tuple[int, int]] | None = None,
    tokens: list[int] | None = None,
) -> None:
    check_writable(output)
    launch.enable("dsv4-indexer")
    gpu = require_gpu()
    from vllm.utils.deep_gemm import is_deep_gemm_supported

    if not is_deep_gemm_supported():
        raise OverlayError(
            "stock's indexer needs DeepGEMM, which cannot run here. Use a Hopper or "
            "Blackwell GPU; `vllm-overlay check` runs anywhere."
        )
    rows = [
        measure(gpu, *batch, count)
        for batch in batches or BATCHES
        for count in tokens or TOKENS
    ]
    results.save(output, rows)
    print(f"{gpu}, microseconds a layer.")
    header = ("requests", "rows", "tokens", "route", "stock", "overlay", "floor")
    lines = (
        (
            *row.case.values(),
            row.details["route"],
            *(
                f"{us:.1f}"
                for us in (row.stock_us, row.overlay_us, row.details["floor_us"])
            ),
            f"{row.speedup:.2f}x",
        )
        for row in rows
    )
    print(format_table((*header, "speed-up"), lines))


def measure(gpu: str, requests: int, rows: int, tokens: int) -> results.Row:
    from vllm.model_executor.kernels.attention.dsa.decode_indexer.hooks import calls
    from vllm_overlay.bench.timing import (
        bytes_per_microsecond,
        fp8_operations_per_microsecond,
        time_captured,
    )
    from vllm_overlay.indexer.step import HEAD_DIM, HEADS, ROUNDING, Step, causal

    keys = requests * max(1, tokens // 4)
    layers = min(_CALLS, 1 + _COLD_BYTES // (keys * _KEY_BYTES))
    step = Step([causal(max(tokens, rows), rows)] * requests, "cuda", layers=layers)
    backend = os.environ.get("VLLM_OVERLAY_INDEXER_BACKEND", "auto")
    before = calls.copy()
    step(backend)
    (route,) = calls - before
    if not step.error() < ROUNDING:
        raise OverlayError(
            f"the {route} route selects wrong keys at {tokens} tokens. Serve with "
            "VLLM_OVERLAY_DISABLE=dsv4-indexer, and report this."
        )
    stock, overlay = time_captured(
        [
            [partial(step, arm, n % layers) for n in range(_CALLS)]
            for arm in ("upstream", backend)
        ]
    )
    floor = max(
        keys * _KEY_BYTES / bytes_per_microsecond(),
        2 * keys * rows * HEADS * HEAD_DIM / fp8_operations_per_microsecond(),
    )
    case: dict[str, str | int] = {
        "requests": requests,
        "rows_per_request": rows,
        "tokens": tokens,
    }
    details = {"route": route, "floor_us": round(floor, 2)}
    return results.Row("indexer", case, gpu, stock, overlay, details)
