# SPDX-License-Identifier: Apache-2.0
"""GPUs that tests compile for, and that need not be present."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.sandbox import ROOT, run
from vllm_overlay.core import launch
from vllm_overlay.harness import cpu


def absent_card_environment(**variables):
    """For a process that installs `tests.integration.absent_card`."""
    # Not `real_environment`: a pytest worker inherits the emulation's variables.
    env = {n: v for n, v in launch.environment().items() if n not in cpu.ENVIRONMENT}
    env["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    # vLLM's CPU platform sets this one whenever a config is built.
    env.pop("VLLM_DISABLE_SHARED_EXPERTS_STREAM", None)
    return env | {"CUDA_VISIBLE_DEVICES": ""} | variables


def own_files(model):
    """Tests time with different clocks, so no result may reach another."""
    return {
        "VLLM_OVERLAY_MOE_TABLES": str(model / "tables"),
        "VLLM_CACHE_ROOT": str(model / "cache"),
    }


def on_absent_hopper(script, model, variables, options):
    """What a script of `tests.integration.absent_card` found, and its log."""
    module = f"tests.integration.absent_card.{script}"
    env = absent_card_environment(**own_files(model) | variables)
    done = run(sys.executable, "-m", module, model, json.dumps(options), env=env)
    return json.loads(done.stdout.splitlines()[-1]) | {"log": done.stdout + done.stderr}


@functools.cache
def _engines(capability):
    """It ends when its input does, with this process."""
    command = sys.executable, "-m", "tests.integration.absent_card.hopper"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = absent_card_environment()
    return subprocess.Popen([*command, str(capability)], env=env, bufsize=1, **pipes)


def serve_absent(model, variables=None, capability=90, **options):
    """What `tests.integration.absent_card.hopper` found, and its log."""
    engines, log = _engines(capability), model / "engine.log"
    request = str(model), own_files(model) | (variables or {}), options, str(log)
    print(json.dumps(request), file=engines.stdin)
    status, text = engines.stdout.readline(), log.read_text()
    assert status == "0\n", text
    return json.loads(text.splitlines()[-1]) | {"log": text}


def build_kernels(test_file, *arguments, **variables):
    """The lines that the `build_kernels.py` beside a test prints.

    It has a process of its own, because the interpreter replaces the compiler.
    """
    env = dict(os.environ, TRITON_INTERPRET="0", **variables)
    env["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    script = Path(test_file).with_name("build_kernels.py")
    return run(sys.executable, script, *arguments, env=env).stdout.splitlines()
