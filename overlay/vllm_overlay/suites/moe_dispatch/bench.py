# SPDX-License-Identifier: Apache-2.0
"""`bench moe`: one MoE call through `FusedMoEKernel.apply`."""

import statistics
from pathlib import Path

from vllm_overlay.core import launch
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import results
from vllm_overlay.harness.gpu import require_gpu

SIZES = (1, 2, 4, 8, 16)
EAGER_SIZES = (1, 16, 128, 1024, 4096, 8192)


def bench(
    names: list[str] | None,
    sizes: list[int] | None,
    output: Path | None,
    eager: bool = False,
    retune: bool = False,
    moe_backend: str = "auto",
) -> None:
    if eager and retune:
        raise OverlayError("--retune times CUDA graphs. Leave out --eager.")
    check_writable(output)
    launch.enable("moe-dispatch")
    gpu = require_gpu()
    from vllm_overlay.harness.timing import (
        bytes_per_microsecond,
        sample_eager,
        time_captured,
    )
    from vllm_overlay.suites.moe_dispatch.baseline import baseline
    from vllm_overlay.suites.moe_dispatch.inputs import named_shapes
    from vllm_overlay.suites.moe_dispatch.retune import with_best_tiles
    from vllm_overlay.suites.moe_dispatch.workload import Workload

    shapes = named_shapes(names)
    sizes = sizes or list(EAGER_SIZES if eager else SIZES)
    area = "moe-eager" if eager else "moe-retuned" if retune else "moe"
    bandwidth = bytes_per_microsecond()
    rows, lines = [], []
    for name, shape in shapes.items():
        if (experts := baseline(shape, moe_backend)) is None:
            continue
        workload = Workload(shape, None, experts)
        for m in sizes:
            batches = workload.batches(m, "random")
            path = workload.verify(batches[0], workload.expected(m, "random"), eager)
            arms = workload.arms(batches)
            if retune:
                arms[0] = with_best_tiles(arms[0])
            # A busy host only ever adds to an eager round, so the fastest one counts.
            stock, overlay = (
                map(min, sample_eager(arms, 31)) if eager else time_captured(arms)
            )
            floor = workload.weight_bytes(batches) / bandwidth
            case: dict[str, str | int] = {"shape": name, "m": m}
            details = {"stock": experts.__name__}
            rows.append(row := results.Row(area, case, gpu, stock, overlay, details))
            times = (f"{time:.1f}" for time in (stock, overlay, floor))
            lines.append((name, m, path, *times, f"{row.speedup:.2f}x"))
        del workload, arms  # Free its weights before the next shape's are made.

    results.save(output, rows)
    if not rows:
        return
    print(f"{gpu}, microseconds a call. Floor: weights at {bandwidth / 1e6:.2f} TB/s.")
    header = ("shape", "M", "path", "stock", "overlay", "floor", "speed-up")
    print(format_table(header, lines))
    for m in sizes:
        speedups = (row.speedup for row in rows if row.case["m"] == m)
        print(f"M={m}: geometric mean {statistics.geometric_mean(speedups):.2f}x")
