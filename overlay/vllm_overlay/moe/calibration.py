# SPDX-License-Identifier: Apache-2.0
"""Measure this GPU's table for the shipped shapes.

python -m vllm_overlay.moe.calibration DIRECTORY
"""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_overlay import launch
from vllm_overlay.cli import report_errors
from vllm_overlay.gpu import require_gpu
from vllm_overlay.output import write_atomically

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
    from vllm.model_executor.layers.fused_moe.dispatch.table import Window

MIN_SPEEDUP = 1.03


def measure_window(shape: "MoEShape") -> "Window":
    """Raise M until the GEMV's worst route no longer beats stock."""
    from vllm.model_executor.layers.fused_moe.dispatch.gemv import MAX_TOKENS
    from vllm.model_executor.layers.fused_moe.dispatch.table import Window
    from vllm_overlay.bench.timing import time_captured, time_eager
    from vllm_overlay.moe.inputs import ROUTES
    from vllm_overlay.moe.workload import Workload

    workload = Workload(shape, "gemv")
    window = Window(eager=0, captured=0)
    for num_tokens in range(1, MAX_TOKENS + 1):
        cases = [workload.batches(num_tokens, route) for route in ROUTES]
        if any(workload.verify(batches[0]) != "gemv" for batches in cases):
            break
        captured, eager = (
            [stock / gemv for stock, gemv in map(timer, map(workload.arms, cases))]
            for timer in (time_captured, time_eager)
        )
        ratios = ", ".join(
            f"{route} {a:.2f}x (eager {b:.2f}x)"
            for route, a, b in zip(ROUTES, captured, eager, strict=True)
        )
        print(f"{shape} M={num_tokens}: {ratios}", flush=True)
        if min(captured) < MIN_SPEEDUP:
            break
        extend = window.eager == window.captured and min(eager) >= MIN_SPEEDUP
        window = Window(num_tokens if extend else window.eager, num_tokens)
    return window


def calibrate(directory: Path, names: list[str] | None) -> None:
    """Save after each shape, and keep the table's other entries."""
    device = require_gpu()
    launch.enable("moe-dispatch")
    from vllm.model_executor.layers.fused_moe.dispatch import table
    from vllm_overlay.moe.inputs import named_shapes

    shapes = named_shapes(names)
    directory.mkdir(parents=True, exist_ok=True)
    path = table.table_path(directory, device)
    windows = dict(table.load_table(directory, device))
    software = {name: version(name) for name in ("vllm", "torch", "triton")}
    for shape in shapes.values():
        windows[shape] = measure_window(shape)
        write_atomically(path, table.dump_table(device, windows, software).encode())
    print(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measure this GPU's MoE table.")
    parser.add_argument("directory", type=Path, help="where to write it")
    parser.add_argument("--shape", dest="names", nargs="+", help="default: all five")
    sys.exit(report_errors(lambda: calibrate(**vars(parser.parse_args()))))
