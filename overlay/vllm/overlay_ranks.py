# SPDX-License-Identifier: Apache-2.0
"""Carry the overlay to Ray actors, and refuse ranks that run other patches.

A rank on stock vLLM runs none of this, and must not make the others hang. So no
check here needs its cooperation.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed

from vllm.overlay_envs import read_manifest
from vllm.version import __version__

STOCK = "stock vLLM"
# Ranks leave the world group's rendezvous together, so only a stock one is this late.
REPORT_TIMEOUT = timedelta(seconds=30)
# Set by the shim: the directory that puts the overlay on PYTHONPATH.
_HOME = "_VLLM_OVERLAY_HOME"
# Set on each actor by a driver that runs the overlay.
_DRIVER = "_VLLM_OVERLAY_DRIVER"
_ALWAYS_FROM_DRIVER = ("ALLOW_UNTESTED", "DISABLE", "MOE_BACKEND")


def patch_set() -> str:
    """What this process runs, in words that are equal on ranks that agree."""
    if manifest := read_manifest():
        return f"digest {manifest['digest']} ({', '.join(manifest['patches'])})"
    return f"vLLM {__version__} with the patches built in"


def add_actor_variables(variables: dict[str, str]) -> None:
    """Add what a Ray actor needs before it imports vLLM."""
    variables[_DRIVER] = patch_set()
    # Empty ones too, so that a node's own setting does not prevail.
    for name in (f"VLLM_OVERLAY_{each}" for each in _ALWAYS_FROM_DRIVER):
        variables[name] = os.environ.get(name, "")
    if cache := os.environ.get("VLLM_OVERLAY_CACHE"):
        variables.setdefault("VLLM_OVERLAY_CACHE", cache)
    if home := os.environ.get(_HOME):
        # Ray expands ${PYTHONPATH} on the actor's node.
        others = variables.get("PYTHONPATH", "${PYTHONPATH}")
        variables["PYTHONPATH"] = os.pathsep.join([home, others])


def check_actors(actors: Sequence[Any]) -> None:
    """On the driver: ask each Ray actor what it runs."""
    import ray

    # Nested, so that Ray sends its code: a stock actor could not import it.
    def report(_: object) -> tuple[str, str | None]:
        import importlib
        import socket

        try:
            module = importlib.import_module("vllm.overlay_ranks")
        except ModuleNotFoundError:
            return socket.gethostname(), None
        return socket.gethostname(), module.patch_set()

    reports = ray.get([actor.__ray_call__.remote(report) for actor in actors])
    _require_agreement(
        {"the driver": patch_set()}
        | {
            f"rank {rank} on {host}": running or STOCK
            for rank, (host, running) in enumerate(reports)
        }
    )


def check_driver() -> None:
    """On a Ray worker: refuse a driver that runs no overlay, and so checks nothing."""
    driver = os.environ.get(_DRIVER, STOCK)
    _require_agreement({"the driver": driver, "this Ray worker": patch_set()})


def check_world() -> None:
    """On each rank, once the world group exists: compare all ranks."""
    size = torch.distributed.get_world_size()
    if size == 1:
        return
    # The store, not a collective, which a stock rank would never join.
    store = torch.distributed.distributed_c10d._get_default_store()
    keys = [f"overlay-patch-set/{rank}" for rank in range(size)]
    store.set(keys[torch.distributed.get_rank()], patch_set())
    with suppress(RuntimeError):
        store.wait(keys, REPORT_TIMEOUT)
    _require_agreement(
        {
            f"rank {rank}": store.get(key).decode() if store.check([key]) else STOCK
            for rank, key in enumerate(keys)
        }
    )


def _require_agreement(running: Mapping[str, str]) -> None:
    groups = defaultdict(list)
    for who, what in running.items():
        groups[what].append(who)
    if len(groups) > 1:
        found = "".join(f"\n  {', '.join(who)}: {what}" for what, who in groups.items())
        raise RuntimeError(
            f"vllm-overlay: these processes run different patch sets.{found}\n"
            "Put the same vLLM and the same overlay at the same path on every "
            "machine, and start each with the same VLLM_OVERLAY_DISABLE. "
            "`vllm-overlay status` shows what a machine would run."
        )
