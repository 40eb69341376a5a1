# SPDX-License-Identifier: Apache-2.0
"""`calibrate`: measure where each path wins on this GPU, for `vllm serve` to use."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_overlay.core import launch
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import format_table
from vllm_overlay.harness.gpu import require_gpu
from vllm_overlay.harness.model_files import read_config
from vllm_overlay.suites.moe_dispatch import crossover, layers, plot

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.dispatch.table import Window
    from vllm_overlay.suites.moe_dispatch.workload import Workload

Dimensions = tuple[int, ...]


def calibrate(
    model: str | None,
    tensor_parallel_size: int | None,
    shapes: list[str] | None,
    plot_file: Path | None,
    moe_backend: str = "auto",
    enable_expert_parallel: bool = False,
) -> None:
    if (tensor_parallel_size or enable_expert_parallel) and not model:
        raise OverlayError("--tensor-parallel-size needs a MODEL; --shape is per rank.")
    wanted = [_parse_shape(text) for text in shapes or ()]
    if model:
        read_config(model)  # Report a bad name before vLLM is imported.
    elif not wanted:
        raise OverlayError("give a MODEL, or --shape EXPERTS,N,K,TOP_K.")
    if plot_file:
        plot.check_plot(plot_file)
    launch.enable("moe-dispatch")
    device = require_gpu()

    from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
    from vllm.model_executor.layers.fused_moe.dispatch.table import Window
    from vllm.overlay.paths.moe_dispatch import moe_table_directories
    from vllm_overlay.suites.moe_dispatch import table_file
    from vllm_overlay.suites.moe_dispatch.baseline import baseline

    directory = moe_table_directories()[0]
    table_file.prepare(directory, device)
    if model:
        ranks = tensor_parallel_size or 1
        options = {
            "moe_backend": moe_backend,
            "enable_expert_parallel": enable_expert_parallel,
        }
        wanted[:0] = layers.calibrate_model(model, ranks, options)
    sweeps, prefills = {}, {}
    for dimensions in dict.fromkeys(wanted):
        shape = MoEShape(*dimensions)
        if (experts := baseline(shape, moe_backend)) is None:
            continue
        _require_idle_gpu()
        points = sweeps[str(shape)] = _measure(dimensions, experts)
        speedups = prefills[str(shape)] = _measure_deep_gemm(dimensions)
        _require_idle_gpu()
        window = Window(*crossover.bounds(points), crossover.winning_range(speedups))
        path = table_file.save(directory, device, shape, window)
        print(f"{device}, {shape}: speed-ups over stock, and the path that will run.")
        print(_describe(points, speedups, window))
        print(f"Saved in {path}. The next `vllm serve` uses it.\n", flush=True)
    if plot_file and sweeps:
        plot.draw(plot_file, device, sweeps, prefills)


def _require_idle_gpu() -> None:
    from vllm.overlay.timing import gpu_is_shared

    if gpu_is_shared():
        raise OverlayError(
            "another process is using the GPU, so this shape's timings are not saved. "
            "Run this again on an idle GPU."
        )


def _measure(dimensions: Dimensions, experts: type) -> list[crossover.Point]:
    """A table holds for Triton and for DeepGEMM alike, so the GEMV must beat both."""
    from tqdm import tqdm

    from vllm.model_executor.layers.fused_moe.dispatch.gemv import MAX_TOKENS
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    def sweep(baseline: type, largest: int) -> list[crossover.Point]:
        workload = _workload(dimensions, "gemv", experts=baseline)
        points = crossover.sweep(partial(crossover.measure_point, workload), largest)
        title = f"{workload.shape}, GEMV against {baseline.__name__}"
        return list(tqdm(points, title, largest, leave=False, unit="M"))

    points = sweep(TritonExperts, MAX_TOKENS)
    if experts is TritonExperts:
        return points
    return list(map(crossover.worse, points, sweep(experts, len(points))))


def _measure_deep_gemm(dimensions: Dimensions) -> dict[int, float]:
    from tqdm import tqdm

    from vllm.model_executor.layers.fused_moe.dispatch.eligibility import (
        why_not_deep_gemm,
    )

    workload = _workload(dimensions, "deepgemm")
    if reason := why_not_deep_gemm(workload.stock[0].kernel.fused_experts):
        print(f"DeepGEMM is not measured, because {reason}.")
        return {}
    title = f"{workload.shape}, DeepGEMM"
    sizes = tqdm(crossover.PREFILL_SIZES, title, leave=False, unit="M")
    host_us = crossover.extra_host_time(workload)
    return {m: crossover.measure_deep_gemm(workload, m, host_us) for m in sizes}


def _workload(dimensions: Dimensions, backend: str, **options: type) -> "Workload":
    from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
    from vllm_overlay.suites.moe_dispatch.workload import Workload

    return Workload(MoEShape(*dimensions), backend, **options)


def _describe(
    points: list[crossover.Point], speedups: dict[int, float], window: "Window"
) -> str:
    def cell(speedup: float, path: str, wins: bool) -> str:
        return f"{speedup:.2f}x {path if wins else 'stock'}"

    gemv = (
        (
            point.num_tokens,
            cell(point.captured, "gemv", point.num_tokens <= window.captured),
            cell(point.eager, "gemv", point.num_tokens <= window.eager),
        )
        for point in points
    )
    deep_gemm = (
        (m, "stock", cell(speedup, "deepgemm", m in window.deepgemm))
        for m, speedup in speedups.items()
    )
    return format_table(("M", "in CUDA graphs", "eager"), (*gemv, *deep_gemm))


def _parse_shape(text: str) -> Dimensions:
    if re.fullmatch(r"\s*[0-9]+(\s*,\s*[0-9]+){3}\s*", text):
        experts, n, k, top_k = map(int, text.split(","))
        if 0 < top_k <= experts and n and k and n % 128 == k % 128 == 0:
            return experts, n, k, top_k
    raise OverlayError(
        f"--shape is {text!r}. Give EXPERTS,N,K,TOP_K, such as 128,768,2048,8: N and K "
        "are multiples of 128, and TOP_K is at most EXPERTS."
    )
