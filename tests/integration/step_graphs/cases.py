# SPDX-License-Identifier: Apache-2.0
"""Play the schedule in an engine of its own for each case of a test."""

import copy
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

from tests.integration.ranks import rank_variables
from tests.sandbox import ROOT
from tests.targets import absent_card_environment
from vllm_overlay.core import launch


@dataclass(frozen=True)
class Case:
    write: Callable
    options: dict = field(default_factory=dict)
    # What the schedule must have met, besides what it always does.
    events: tuple = ()
    variables: dict = field(default_factory=dict)
    setup: dict = field(default_factory=dict)
    faults: tuple = ("stale blocks", "stale seeds")


def play(work, case, ways=(), script="step_graphs.engine", **variables):
    """Each rank's runs, by way."""
    ways = ways or ("off", "on", *case.faults)
    setup = {"steps": 500, "longest_prompt": 2048, "ways": ways} | case.setup
    limit = case.options.get("max_model_len", 2048)
    setup["longest_prompt"] = min(setup["longest_prompt"], limit * 3 // 4)
    setup["options"] = options = copy.deepcopy(case.options)
    if "model" in (speculation := options.get("speculative_config", {})):
        speculation["model"] = str(work / "model" / speculation["model"])
    if connector := options.get("kv_transfer_config"):
        connector["kv_connector_extra_config"] = {"shared_storage_path": str(work)}
    case.write(work / "model")
    if "reloaded" in case.events:
        case.write(work / "other", seed=1)
        setup["other_weights"] = str(work / "other")
    env = launch.environment(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    env["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    if "absent_card" in setup:
        env = absent_card_environment(VLLM_DISABLE_PYNCCL="1")
    env["VLLM_MAX_STOP_STRINGS"] = "32"
    env["VLLM_OVERLAY_LINEAR_GEMV"] = "always"  # Or timings would choose kernels.

    def rank(number, own):
        result = work / f"rank-{number}.json"
        engine = (sys.executable, "-m", f"tests.integration.{script}")
        command = ("timeout", "800", *engine, result, work / "model", json.dumps(setup))
        log, given = result.with_suffix(".log"), env | case.variables | variables | own
        with log.open("wb") as file:
            status = subprocess.call(command, env=given, stdout=file, stderr=file)
        assert status == 0, log.read_text()[-6000:]
        return json.loads(result.read_text())

    sizes = (options.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "data"))
    ranks = rank_variables(math.prod(sizes))
    with ThreadPoolExecutor() as pool:
        return list(pool.map(rank, range(len(ranks)), ranks))


def play_selected(request, directories, cases, play=play):
    """The selected cases' engines start side by side. It gives their runs by name."""
    selected = {
        item.callspec.params["name"]
        for item in request.session.items
        if getattr(item, "module", None) is request.module
        and hasattr(item, "callspec")
        and not item.get_closest_marker("skip")
    }
    played = {}
    # One that sizes its cache itself would count the others' memory.
    for names in selected - {"profiled"}, selected & {"profiled"}:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for name in names:
                played[name] = pool.submit(play, directories.mktemp(name), cases[name])
    return lambda name: played[name].result()


def each_of(names):
    """A case whose name starts with "cpu-" needs no GPU, but is slow."""

    def marks(name):
        if name.startswith("cpu"):
            return () if name == "cpu" else pytest.mark.full
        return pytest.mark.gpu

    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=marks(n)) for n in names]
    )
