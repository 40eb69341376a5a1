# SPDX-License-Identifier: Apache-2.0
"""Give each kind of linear layer the kernel that is fastest, if that is not stock's."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.gemv.dense import grouped, hooks, trial
from vllm.model_executor.kernels.gemv.dense.kernel import (
    DIRECTORIES,
    compiled,
)
from vllm.model_executor.kernels.gemv.dense.kinds import AnyLayer, Kind, find_kinds
from vllm.overlay import measured
from vllm.overlay.paths.linear_gemv import ENABLED, PATH
from vllm.overlay.timing import MIN_SPEEDUP, Stopwatch, are_possible

# For each of `trial.SIZES`, the microseconds of stock and of each candidate.
# It is empty if the kind has to run stock.
Times = list[list[float]]


def calibrate(config: VllmConfig, model: torch.nn.Module) -> None:
    grouped.kernels.clear()
    kinds = find_kinds(model, config.model_config.dtype)
    with (
        measured.outside_memory_peak(),
        torch.inference_mode(),
        set_current_vllm_config(config),
    ):
        own = {kind: _times(kind, layers) for kind, layers in kinds.items()}
    # Ranks that rounded a replicated layer differently could choose different experts.
    ranks = measured.of_all_ranks(own)
    for kind, times in own.items():
        each = [rank[kind] for rank in ranks if kind in rank]
        if all(each):
            _install(kind, choices(each))
        elif times:
            PATH.report("stock", "another rank does not run it", of=kind)


def choices(ranks: list[Times]) -> list[int | None]:
    """For each size, the candidate whose slowest rank is fastest, or None for stock."""
    chosen = []
    for size in zip(*ranks, strict=True):
        stock, *ours = map(max, zip(*size, strict=True))
        is_timed = not any(math.isnan(time) for rank in size for time in rank)
        wins = is_timed and min(ours) * MIN_SPEEDUP <= stock
        chosen.append(ours.index(min(ours)) if wins else None)
    return chosen


def _install(kind: Kind, chosen: list[int | None]) -> None:
    kernels, served = kind.candidates(), []
    for tokens in range(1, hooks.MAX_TOKENS + 1):
        timed = next(n for n, size in enumerate(trial.SIZES) if size >= tokens)
        if (index := chosen[timed]) is not None:
            if kind.groups:
                grouped.kernels[kind.stored, kind.groups, tokens] = kernels[index]
            else:
                hooks.kernels[kind.stored, kind.input_dtype, tokens] = kernels[index]
            served.append(str(tokens))
    if served:
        route = "grouped" if kind.groups else "gemv"
        PATH.report(f"M={', '.join(served)}", of=kind, route=route)
    else:
        PATH.report("stock", "the GEMV gains nothing on this GPU", of=kind)


def _times(kind: Kind, layers: list[AnyLayer]) -> Times:
    """Every start checks the kernels, which also loads them before any graph does."""
    kernels = kind.candidates()

    def parse(saved: Any) -> Times:
        sizes, arms = range(len(trial.SIZES)), range(1 + len(kernels))
        times = [[float(saved[size][arm]) for arm in arms] for size in sizes]
        return times if all(map(are_possible, times)) else []

    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(compiled, kernels))
        if inaccuracy := trial.why_not_accurate(kind, layers[0], kernels):
            PATH.log(f"{PATH.title} for {kind}: stock", inaccuracy, warn=True)
            return []
        if ENABLED.read() == "always":  # As if the first kernel had won.
            return [[math.inf, *range(len(kernels))] for _ in trial.SIZES]
        path = measured.path_for("linear", kind, *DIRECTORIES)
        return measured.load(path, parse) or _measure(kind, layers, path)
    # Such as too little free memory, or no NVRTC. The layer works without the GEMV.
    except Exception as error:
        failure = f"its trial failed ({type(error).__name__}: {error})"
        PATH.log(f"{PATH.title} for {kind}: stock", failure, warn=True)
        return []


def _measure(kind: Kind, layers: list[AnyLayer], path: Path) -> Times:
    start, kernels, watch = time.perf_counter(), kind.candidates(), Stopwatch()
    times = [trial.microseconds(kind, layers, kernels, m, watch) for m in trial.SIZES]
    took = f"calibrated in {time.perf_counter() - start:.1f} s"
    PATH.report(f"{took}, and {measured.save(path, times, watch)}", of=kind, on=False)
    return times
