# SPDX-License-Identifier: Apache-2.0
"""`bench moe`: one MoE call through `FusedMoEKernel.apply`, in a CUDA graph."""

import statistics
from pathlib import Path

from vllm_overlay import launch
from vllm_overlay.bench import results
from vllm_overlay.gpu import require_gpu
from vllm_overlay.output import check_writable, format_table

SIZES = (1, 2, 4, 8, 16)


def bench(
    names: list[str] | None, sizes: list[int] | None, output: Path | None
) -> None:
    check_writable(output)
    launch.enable("moe-dispatch")
    gpu = require_gpu()
    from vllm_overlay.bench.timing import bytes_per_microsecond, time_captured
    from vllm_overlay.moe.inputs import named_shapes
    from vllm_overlay.moe.workload import Workload

    shapes = named_shapes(names)
    bandwidth = bytes_per_microsecond()
    rows, lines = [], []
    for name, shape in shapes.items():
        workload = Workload(shape, backend=None)
        for m in sizes or SIZES:
            batches = workload.batches(m, "random")
            path = workload.verify(batches[0])
            stock, overlay = time_captured(workload.arms(batches))
            floor = workload.weight_bytes(batches) / bandwidth
            row = results.Row("moe", {"shape": name, "m": m}, gpu, stock, overlay)
            rows.append(row)
            times = (f"{time:.1f}" for time in (stock, overlay, floor))
            lines.append((name, m, path, *times, f"{row.speedup:.2f}x"))
        del workload  # Free its weights before the next shape's are made.

    results.save(output, rows)
    print(f"{gpu}, microseconds a call. Floor: weights at {bandwidth / 1e6:.2f} TB/s.")
    header = ("shape", "M", "path", "stock", "overlay", "floor", "speed-up")
    print(format_table(header, lines))
    for m in sizes or SIZES:
        speedups = (row.speedup for row in rows if row.case["m"] == m)
        print(f"M={m}: geometric mean {statistics.geometric_mean(speedups):.2f}x")
