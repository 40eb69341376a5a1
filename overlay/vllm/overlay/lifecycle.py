# SPDX-License-Identifier: Apache-2.0
"""The worker's calls as it starts, which each fast path may register for."""

import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, get_args

from vllm.overlay.fast_path import FastPath, Stage
from vllm.overlay.paths import fast_paths
from vllm.overlay.reloads import guard_graphs, models_of
from vllm.overlay.tuner import Offer, tune

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


def prepare_fast_paths(worker: "Worker", stage: Stage) -> None:
    """All ranks call this, in one order."""
    # vLLM's own tests of the worker give it no model.
    if not hasattr(getattr(worker, "model_runner", None), "model"):
        return
    for path, offer in offers(stage):
        if layouts := tune(
            path, offer, worker.vllm_config, models_of(worker.model_runner)
        ):
            guard_graphs(worker.model_runner, path.name, layouts)


def offers(*stages: Stage) -> Iterator[tuple[FastPath, Offer]]:
    """By default of every stage, in the order of a start."""
    for stage in stages or get_args(Stage):
        for path in fast_paths():
            if path.offer and path.offer[0] == stage and (offer := offer_of(path)):
                yield path, offer


def offer_of(path: FastPath) -> Offer | None:
    """None also if its patch is left out, and so has only its declaration."""
    if path.offer is None:
        return None
    module, _, function = path.offer[1].rpartition(".")
    try:
        offer: Offer = getattr(importlib.import_module(module), function)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            return None
        raise
    return offer
