# SPDX-License-Identifier: Apache-2.0
"""Give each indexer layer its crossovers, before vLLM plans its memory and graphs."""

import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import vllm.envs as envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.attention.dsa.decode_indexer.fused import (
    agree_on_kernels,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layer import (
    Crossover,
    LayerInfo,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.measure import (
    Sweep,
    WrongKeysError,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.route import (
    choose_route,
    is_benchmarked,
)
from vllm.overlay import measured
from vllm.overlay.paths.dsv4_indexer import CALIBRATE, PATH
from vllm.overlay.timing import Stopwatch

Crossovers = tuple[Crossover, ...]


def calibrate(config: VllmConfig, layers: list[torch.nn.Module]) -> None:
    """Every rank of a tensor-parallel group has to call this."""
    infos = list(dict.fromkeys(each.decode_indexer for each in layers))
    rows = range(1, 2 + config.num_speculative_tokens)
    sizes = (info.size(1, n, 1) for info in infos for n in rows)
    agree_on_kernels([s for s in sizes if choose_route(s, wins=True).name == "fused"])
    own = {info: _own_crossovers(info, config) for info in infos}
    ranks = measured.of_all_ranks(own)
    for layer in layers:
        info = layer.decode_indexer
        crossovers = agree([each.get(info, ()) for each in ranks])
        layer.decode_indexer = replace(info, crossovers=crossovers)


def planned(info: LayerInfo, config: VllmConfig) -> Crossovers | None:
    """What the settings and the cache give it, or None if it is to be measured."""
    if not _has_a_choice(info, config):
        return ()
    size = info.size(1, 1 + config.num_speculative_tokens, 1)
    # There it wins at every length. With more rows, it loses for a short request.
    is_h200 = torch.cuda.get_device_name() == "NVIDIA H200"
    if is_h200 and is_benchmarked(size) and size.rows == 1:
        return ()
    sweep = Sweep.of(info, config)
    found = measured.load(_path(sweep), partial(_parse, sweep))
    return found or (() if CALIBRATE.read() == "0" else None)


def agree(ranks: list[Crossovers]) -> Crossovers:
    """Win where all do. Other routes would give ranks other graphs to capture."""
    if len({tuple((each.rows, each.requests) for each in own) for own in ranks}) > 1:
        # A rank has no result, so only what rules the fused route out counts.
        return tuple(replace(each, keys=None) for each in max(ranks, key=len))
    return tuple(
        max(same, key=lambda each: torch.inf if each.keys is None else each.keys)
        for same in zip(*ranks, strict=True)
    )


def _has_a_choice(info: LayerInfo, config: VllmConfig) -> bool:
    """Between stock and the fused route."""
    size = info.size(1, 1 + config.num_speculative_tokens, 1)
    return (
        bool(info.max_keys)
        and envs.VLLM_OVERLAY_INDEXER_BACKEND == "auto"
        and choose_route(size, wins=True).name == "fused"
    )


def _own_crossovers(info: LayerInfo, config: VllmConfig) -> Crossovers:
    """Every start that may take the fused route checks it, timed or not."""
    if not _has_a_choice(info, config):
        return ()
    sweep, crossovers = Sweep.of(info, config), planned(info, config)
    is_default = is_benchmarked(info.size(1, 1, 1))
    never = tuple(Crossover(*batch, None) for batch in sweep.batches())
    try:
        with set_current_vllm_config(config):
            if crossovers is None:
                return _measure(sweep)
            if crossovers != never and (crossovers or is_default):
                sweep.check()
            return crossovers
    except WrongKeysError:
        reason = "the fused route selects other keys"
        PATH.log(f"{PATH.title}: upstream", reason, warn=True)
        return never
    # Such as too little free memory. The layer works without the fused route.
    except Exception as error:
        failure = f"its trial failed ({type(error).__name__}: {error})"
        PATH.log(f"{PATH.title}: upstream", failure, warn=True)
        return never if is_default else ()
    finally:
        torch.cuda.empty_cache()


def _measure(sweep: Sweep) -> Crossovers:
    start, stopwatch = time.perf_counter(), Stopwatch()
    crossovers = tuple(sweep.crossovers(stopwatch))
    outcome = measured.save(_path(sweep), list(map(asdict, crossovers)), stopwatch)
    took = f"calibrated in {time.perf_counter() - start:.1f} s"
    PATH.report(f"{took}, and {outcome}", on=False)
    return crossovers


def _path(sweep: Sweep) -> Path:
    return measured.path_for("indexer", sweep, Path(__file__).parent)


def _parse(sweep: Sweep, entries: Any) -> Crossovers:
    """Raises a `LookupError` unless the sweep could have given these entries."""
    floors = {floor: floor for floor in (*sweep.floors(), None)}
    found = {(each["rows"], each["requests"]): each["keys"] for each in entries}
    return tuple(Crossover(*batch, floors[found[batch]]) for batch in sweep.batches())
