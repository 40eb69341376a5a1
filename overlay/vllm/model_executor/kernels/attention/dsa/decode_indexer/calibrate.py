# SPDX-License-Identifier: Apache-2.0
"""Give each indexer layer its crossovers, before vLLM plans its memory and graphs."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

import vllm.envs as envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layer import (
    Crossover,
    LayerInfo,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.measure import (
    REQUESTS,
    Sweep,
    WrongKeysError,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.route import (
    choose_route,
    is_benchmarked,
)
from vllm.overlay import measured
from vllm.overlay.paths.dsv4_indexer import CALIBRATE, PATH

Crossovers = tuple[Crossover, ...]


def calibrate(config: VllmConfig, layers: list[torch.nn.Module]) -> None:
    """Every rank of a tensor-parallel group has to call this."""
    own = {}
    for info in dict.fromkeys(each.decode_indexer for each in layers):
        crossovers = planned(info, config)
        own[info] = (
            _measure(Sweep.of(info, config), config)
            if crossovers is None
            else crossovers
        )
    ranks = measured.of_all_ranks(own)
    for layer in layers:
        info = layer.decode_indexer
        crossovers = agree([each.get(info, ()) for each in ranks])
        layer.decode_indexer = replace(info, crossovers=crossovers)


def planned(info: LayerInfo, config: VllmConfig) -> Crossovers | None:
    """What the settings and the cache give it, or None if it is to be measured."""
    size = info.size(1, 1 + config.num_speculative_tokens, 1)
    if (
        not info.max_keys
        or envs.VLLM_OVERLAY_INDEXER_BACKEND != "auto"
        or choose_route(size, wins=True).name != "fused"
    ):
        return ()
    # There it wins at every length. With more rows, it loses for a short request.
    is_h200 = torch.cuda.get_device_name() == "NVIDIA H200"
    if is_h200 and is_benchmarked(size) and size.rows == 1:
        return ()
    found = measured.load(_path(Sweep.of(info, config)), _parse)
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


def _measure(sweep: Sweep, config: VllmConfig) -> Crossovers:
    start = time.perf_counter()
    try:
        with set_current_vllm_config(config):
            crossovers = tuple(sweep.crossovers())
    except WrongKeysError:
        PATH.log(
            f"{PATH.title}: upstream", "the fused route selects other keys", warn=True
        )
        rows = range(1, len(sweep.flattens) + 1)
        return tuple(
            Crossover(n, requests, None) for n in rows for requests in REQUESTS
        )
    # Such as too little free memory. The layer works without a calibration.
    except Exception as error:
        failure = f"its trial failed ({type(error).__name__}: {error})"
        PATH.log(f"{PATH.title}: not calibrated", failure, warn=True)
        return ()
    finally:
        torch.cuda.empty_cache()
    outcome = measured.save(_path(sweep), list(map(asdict, crossovers)))
    took = f"calibrated in {time.perf_counter() - start:.1f} s"
    PATH.report(f"{took}, and {outcome}", on=False)
    return crossovers


def _path(sweep: Sweep) -> Path:
    return measured.path_for("indexer", sweep, Path(__file__).parent)


def _parse(entries: Any) -> Crossovers:
    return tuple(
        Crossover(
            int(each["rows"]),
            int(each["requests"]),
            None if each["keys"] is None else int(each["keys"]),
        )
        for each in entries
    )
