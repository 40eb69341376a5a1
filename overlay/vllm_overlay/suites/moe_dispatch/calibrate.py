# SPDX-License-Identifier: Apache-2.0
"""`calibrate`: measure where each path wins on this GPU, for `vllm serve` to use."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_overlay.core import launch
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import format_table
from vllm_overlay.harness.gpu import require_gpu
from vllm_overlay.harness.model_files import read_config
from vllm_overlay.harness.plots import check_plot
from vllm_overlay.suites.moe_dispatch import layers, plot

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
    from vllm.model_executor.layers.fused_moe.dispatch.table import Window
    from vllm_overlay.suites.moe_dispatch.crossover import Curve

Dimensions = tuple[int, ...]


def calibrate(
    model: str | None,
    tensor_parallel_size: int | None,
    shapes: list[str] | None,
    plot_file: Path | None,
    moe_backend: str = "auto",
    enable_expert_parallel: bool = False,
    options: Sequence[str] = (),
) -> None:
    if (tensor_parallel_size or enable_expert_parallel or options) and not model:
        raise OverlayError("vLLM's options need a MODEL; --shape is per rank.")
    wanted = [_parse_shape(text) for text in shapes or ()]
    if model:
        read_config(model)  # Report a bad name before vLLM is imported.
    elif not wanted:
        raise OverlayError("give a MODEL, or --shape EXPERTS,N,K,TOP_K.")
    if plot_file:
        check_plot(plot_file)
    launch.enable("moe-dispatch")
    device = require_gpu()

    from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
    from vllm.overlay.paths.moe_dispatch import moe_table_directories
    from vllm_overlay.suites.moe_dispatch import crossover, table_file
    from vllm_overlay.suites.moe_dispatch.baseline import baseline

    directory = moe_table_directories()[0]
    table_file.prepare(directory, device)
    if model:
        ranks = tensor_parallel_size or 1
        given = {
            "moe_backend": moe_backend,
            "enable_expert_parallel": enable_expert_parallel,
        }
        wanted[:0] = layers.calibrate_model(model, ranks, given | {"words": options})
    sweeps = {}
    for shape in (MoEShape(*each) for each in dict.fromkeys(wanted)):
        if (experts := baseline(shape, moe_backend)) is None:
            continue
        print(f"Measuring the GEMV and DeepGEMM for {shape}.", flush=True)
        curves = sweeps[str(shape)] = _measure(shape, experts)
        window = crossover.window(*curves)
        path = table_file.save(directory, device, shape, window)
        print(f"{device}, {shape}: speed-ups over stock, and the path that will run.")
        print(_describe(window, *curves))
        print(f"Saved in {path}. The next `vllm serve` uses it.\n", flush=True)
    if plot_file and sweeps:
        plot.draw(plot_file, device, sweeps)


def _measure(shape: "MoEShape", experts: type) -> "tuple[Curve, Curve, Curve]":
    """A table holds for Triton and for DeepGEMM alike, so the GEMV must beat both."""
    from vllm.model_executor.layers.fused_moe.dispatch import eligibility, gemv
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm_overlay.suites.moe_dispatch import crossover, workload

    def route(name: str, stock: type = TritonExperts) -> crossover.Route:
        return crossover.Route(workload.Workload(shape, name, stock), name)

    backends = dict.fromkeys((TritonExperts, experts))
    curves = crossover.sweep_gemv(
        [route("gemv", each) for each in backends], gemv.MAX_TOKENS
    )
    deep_gemm = route("deepgemm")
    if reason := eligibility.why_not_deep_gemm(
        deep_gemm.workload.stock[0].kernel.fused_experts
    ):
        print(f"DeepGEMM is not measured, because {reason}.")
        return *curves, {}
    return *curves, crossover.sweep_deep_gemm(deep_gemm)


def _describe(
    window: "Window", captured: "Curve", eager: "Curve", deep_gemm: "Curve"
) -> str:
    def cell(speedup: float, path: str, wins: bool) -> str:
        return f"{speedup:.2f}x {path if wins else 'stock'}"

    lines = [
        (
            m,
            cell(each, "gemv", m <= window.captured),
            cell(eager[m], "gemv", m <= window.eager),
        )
        for m, each in captured.items()
    ]
    for m, each in deep_gemm.items():
        lines.append((m, "stock", cell(each, "deepgemm", m in window.deepgemm)))
    return format_table(("M", "in CUDA graphs", "eager"), lines)


def _parse_shape(text: str) -> Dimensions:
    if re.fullmatch(r"\s*[0-9]+(\s*,\s*[0-9]+){3}\s*", text):
        experts, n, k, top_k = map(int, text.split(","))
        if 0 < top_k <= experts and n and k and n % 128 == k % 128 == 0:
            return experts, n, k, top_k
    raise OverlayError(
        f"--shape is {text!r}. Give EXPERTS,N,K,TOP_K, such as 128,768,2048,8: N and K "
        "are multiples of 128, and TOP_K is at most EXPERTS."
    )
