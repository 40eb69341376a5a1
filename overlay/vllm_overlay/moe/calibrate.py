# SPDX-License-Identifier: Apache-2.0
"""`calibrate`: measure where the GEMV wins on this GPU, for `vllm serve` to use."""

import re
from functools import partial
from pathlib import Path

from vllm_overlay import launch
from vllm_overlay.errors import OverlayError
from vllm_overlay.gpu import require_gpu
from vllm_overlay.moe import crossover, plot
from vllm_overlay.moe.model_config import model_shape
from vllm_overlay.output import format_table

Dimensions = tuple[int, ...]


def calibrate(
    model: str | None,
    tensor_parallel_size: int | None,
    shapes: list[str] | None,
    plot_file: Path | None,
) -> None:
    if tensor_parallel_size and not model:
        raise OverlayError("--tensor-parallel-size needs a MODEL; --shape is per rank.")
    wanted = [_parse_shape(text) for text in shapes or ()]
    if model:
        wanted.insert(0, model_shape(model, tensor_parallel_size or 1))
    if not wanted:
        raise OverlayError("give a MODEL, or --shape EXPERTS,N,K,TOP_K.")
    if plot_file:
        plot.check_plot(plot_file)
    launch.enable("moe-dispatch")
    device = require_gpu()

    from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
    from vllm.model_executor.layers.fused_moe.dispatch.table import Window
    from vllm.overlay_envs import moe_table_directories
    from vllm_overlay.moe import table_file

    directory = moe_table_directories()[0]
    table_file.prepare(directory, device)
    sweeps = {}
    for dimensions in dict.fromkeys(wanted):
        shape = MoEShape(*dimensions)
        points = sweeps[str(shape)] = _measure(dimensions)
        eager, captured = crossover.bounds(points)
        path = table_file.save(directory, device, shape, Window(eager, captured))
        rows = (
            (
                point.num_tokens,
                _cell(point.captured, point.num_tokens <= captured),
                _cell(point.eager, point.num_tokens <= eager),
            )
            for point in points
        )
        print(f"{device}, {shape}: the GEMV's speed-up, and the path that will run.")
        print(format_table(("M", "in CUDA graphs", "eager"), rows))
        print(f"Saved in {path}. The next `vllm serve` uses it.\n", flush=True)
    if plot_file:
        plot.draw(plot_file, device, sweeps)


def _measure(dimensions: Dimensions) -> list[crossover.Point]:
    from tqdm import tqdm

    from vllm.model_executor.layers.fused_moe.dispatch.gemv import MAX_TOKENS
    from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
    from vllm_overlay.moe.workload import Workload

    shape = MoEShape(*dimensions)
    measure = partial(crossover.measure_point, Workload(shape, "gemv"))
    points = crossover.sweep(measure, MAX_TOKENS)
    return list(tqdm(points, str(shape), MAX_TOKENS, leave=False, unit="M"))


def _cell(speedup: float, earned: bool) -> str:
    return f"{speedup:.2f}x {'gemv' if earned else 'stock'}"


def _parse_shape(text: str) -> Dimensions:
    if re.fullmatch(r"\s*[0-9]+(\s*,\s*[0-9]+){3}\s*", text):
        experts, n, k, top_k = map(int, text.split(","))
        if 0 < top_k <= experts and n and k and n % 128 == k % 128 == 0:
            return experts, n, k, top_k
    raise OverlayError(
        f"--shape is {text!r}. Give EXPERTS,N,K,TOP_K, such as 128,768,2048,8: N and K "
        "are multiples of 128, and TOP_K is at most EXPERTS."
    )
