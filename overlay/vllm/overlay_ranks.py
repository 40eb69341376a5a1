# SPDX-License-Identifier: Apache-2.0
"""Carry the overlay to Ray actors, and refuse ranks that run other patches or settings.

A rank on stock vLLM runs none of this, and must not make the others hang. So no
check here needs its cooperation.
"""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed

from vllm.overlay.paths import all_variables
from vllm.overlay_envs import read_manifest
from vllm.version import __version__

STOCK = "stock vLLM"
# Ranks leave the world group's rendezvous together, so only a stock one is this late.
REPORT_TIMEOUT = timedelta(seconds=30)
# Set by the shim: the directory that puts the overlay on PYTHONPATH.
_HOME = "_VLLM_OVERLAY_HOME"
# Set on each actor by a driver that runs the overlay.
_DRIVER = "_VLLM_OVERLAY_DRIVER"
_SHARED = [variable for variable in all_variables() if variable.ranks_must_agree]
# The driver runs no model, so it may lack the files in these.
_DIRECTORIES = [variable.name for variable in _SHARED if variable.is_directory]
_ALWAYS_FROM_DRIVER = [
    *("VLLM_OVERLAY_ALLOW_UNTESTED", "VLLM_OVERLAY_DISABLE", "VLLM_OVERLAY_PATCHES"),
    *("VLLM_OVERLAY_METRICS_ADDRESS", "VLLM_OVERLAY_REQUIRE"),
    *(variable.name for variable in _SHARED if not variable.is_directory),
]
# What a process runs, and its settings by name.
Report = tuple[str, dict[str, str]]


def patch_set() -> str:
    """What this process runs, in words that are equal on ranks that agree."""
    if manifest := read_manifest():
        return f"digest {manifest['digest']} ({', '.join(manifest['patches'])})"
    return f"vLLM {__version__} with the patches built in"


def settings() -> dict[str, str]:
    """The values that all ranks must share, however each was spelled."""
    return {variable.name: variable.describe() for variable in _SHARED}


def add_actor_variables(variables: dict[str, str]) -> None:
    """Add what a Ray actor needs before it imports vLLM."""
    variables[_DRIVER] = patch_set()
    # Empty ones too, so that a node's own setting does not prevail.
    for name in _ALWAYS_FROM_DRIVER:
        variables[name] = os.environ.get(name, "")
    for name in ("VLLM_OVERLAY_CACHE", *_DIRECTORIES):
        if directory := os.environ.get(name):
            variables.setdefault(name, directory)
    if home := os.environ.get(_HOME):
        # Ray expands ${PYTHONPATH} on the actor's node.
        others = variables.get("PYTHONPATH", "${PYTHONPATH}")
        variables["PYTHONPATH"] = os.pathsep.join([home, others])


def check_actors(actors: Sequence[Any]) -> None:
    """On the driver: ask each Ray actor what it runs."""
    import ray

    # Nested, so that Ray sends its code: a stock actor could not import it.
    def report(_: object) -> tuple[str, Report | None]:
        import importlib
        import socket

        try:
            module = importlib.import_module("vllm.overlay_ranks")
        except ModuleNotFoundError:
            return socket.gethostname(), None
        # An older release of the overlay has no settings to report.
        found = module.settings() if hasattr(module, "settings") else {}
        return socket.gethostname(), (module.patch_set(), found)

    reports = ray.get([actor.__ray_call__.remote(report) for actor in actors])
    own = {
        name: value for name, value in settings().items() if name not in _DIRECTORIES
    }
    _require_agreement(
        {"the driver": (patch_set(), own)}
        | {
            f"rank {rank} on {host}": running or (STOCK, {})
            for rank, (host, running) in enumerate(reports)
        }
    )


def check_driver() -> None:
    """On a Ray worker: refuse a driver that runs no overlay, and so checks nothing."""
    driver = os.environ.get(_DRIVER, STOCK)
    _require_agreement(
        {"the driver": (driver, {}), "this Ray worker": (patch_set(), {})}
    )


def check_world() -> None:
    """On each rank, once the world group exists: compare all ranks."""
    size = torch.distributed.get_world_size()
    if size == 1:
        return
    # The store, not a collective, which a stock rank would never join.
    store = torch.distributed.distributed_c10d._get_default_store()
    keys = [f"overlay-patch-set/{rank}" for rank in range(size)]
    own = f"{patch_set()}\n{json.dumps(settings())}"
    store.set(keys[torch.distributed.get_rank()], own)
    with suppress(RuntimeError):
        store.wait(keys, REPORT_TIMEOUT)

    def report(key: str) -> Report:
        text = store.get(key).decode() if store.check([key]) else STOCK
        running, _, values = text.partition("\n")
        return running, json.loads(values or "{}")

    _require_agreement({f"rank {rank}": report(key) for rank, key in enumerate(keys)})


def _require_agreement(reports: Mapping[str, Report]) -> None:
    if found := _differences({who: report[0] for who, report in reports.items()}):
        raise RuntimeError(
            f"vllm-overlay: these processes run different patch sets.{found}\n"
            "Put the same vLLM and the same overlay at the same path on every "
            "machine, and start each with the same VLLM_OVERLAY_DISABLE and "
            "VLLM_OVERLAY_PATCHES. `vllm-overlay status` shows what a machine would "
            "run."
        )
    differing = ""
    for name in sorted({name for _, values in reports.values() for name in values}):
        values = {who: own[name] for who, (_, own) in reports.items() if name in own}
        if found := _differences(values):
            differing += f"\n{name}{found}"
    if differing:
        raise RuntimeError(
            f"vllm-overlay: these processes have different settings.{differing}\n"
            "Start every rank with the same value. For a directory, copy its files to "
            "every machine."
        )


def _differences(values: Mapping[str, str]) -> str:
    """A line for each value and who has it, or nothing if all have the same."""
    groups = defaultdict(list)
    for who, what in values.items():
        groups[what].append(who)
    lines = (f"\n  {', '.join(who)}: {what}" for what, who in groups.items())
    return "".join(lines) if len(groups) > 1 else ""
