# SPDX-License-Identifier: Apache-2.0
"""`bench planner`: one launch of MSA's plan kernel."""

from collections.abc import Callable, Iterator
from pathlib import Path

from vllm_overlay.core import launch
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import format_table
from vllm_overlay.harness import benchmark, results
from vllm_overlay.harness.gpu import architecture
from vllm_overlay.suites.msa_planner import inputs, library, parity
from vllm_overlay.suites.msa_planner.case import Case

_WARM_LAUNCHES = 8


def bench(output: Path | None) -> None:
    enable, unit = launch.enable_beside_stock, "microseconds a plan"
    benchmark.run("msa-planner", output, _measure, unit, enable=enable)


def _measure(gpu: str) -> Iterator[results.Row]:
    import torch

    from vllm_overlay.harness.timing import time_captured

    stock, patched = library.load_both("main", architecture())
    (floor,) = time_captured([[torch.zeros(1, device="cuda").zero_]])
    for name, case in inputs.benchmarks().items():
        path = parity.compare(stock, patched, case)
        if path == parity.DIFFERENT:
            raise OverlayError(
                f"the plan for {name} is not stock's. Serve with "
                "VLLM_OVERLAY_DISABLE=msa-planner, and report this."
            )
        calls = [_launcher(planner, case) for planner in (stock, patched)]
        cold = time_captured([[call] for call in calls])
        warm = time_captured([[call] * _WARM_LAUNCHES for call in calls])
        details = {
            "path": path,
            "waves": patched.run(case).waves,
            "warm_us": [round(time, 2) for time in warm],
            "floor_us": round(floor, 2),
        }
        yield results.Row("planner", {"name": name}, gpu, cold[0], cold[1], details)


def describe(rows: list[results.Row]) -> str:
    lines = (
        (
            row.case["name"],
            row.details["path"],
            row.details["waves"] or "",
            results.pair(row.stock_us, row.overlay_us),
            f"{row.speedup:.1f}x",
            results.pair(*row.details["warm_us"]),
        )
        for row in rows
    )
    return format_table(("name", "path", "waves", "cold", "speed-up", "warm"), lines)


def _launcher(planner: library.Planner, case: Case) -> Callable[[], None]:
    import torch

    arrays = [torch.from_numpy(array).cuda() for array in case.arrays()]

    def call() -> None:
        pointers = [array.data_ptr() if array.numel() else 0 for array in arrays]
        planner.launch(case, pointers, torch.cuda.current_stream().cuda_stream)

    return call
