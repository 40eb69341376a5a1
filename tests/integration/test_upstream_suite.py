# SPDX-License-Identifier: Apache-2.0
"""vLLM's own tests of the files that we patch, run through the overlay."""

import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.sandbox import SERIES, run
from vllm_overlay import launch
from vllm_overlay.cpu import ENVIRONMENT

# Those that need no GPU and no model.
SUITES = ["tests/test_envs.py"]
ROCM_SUITE = "tests/kernels/attention/test_rocm_triton_attn_dsv4.py"


def test_upstream_tests_pass_through_the_overlay(sdist, tmp_path):
    # Away from the source, which would otherwise be imported in place of the wheel.
    shutil.copytree(sdist(SERIES.base_version()) / "tests", tmp_path / "tests")
    env = launch.environment(**ENVIRONMENT)
    del env["VLLM_HOST_IP"]  # One of the tests expects its default.
    done = run(sys.executable, "-m", "pytest", "-qs", *SUITES, env=env, cwd=tmp_path)
    assert "applied: overlay-hooks" in done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 20


@pytest.mark.gpu
def test_upstream_rocm_tests_fare_as_on_stock(sdist, tmp_path):
    """Some need AITER or an AMD GPU's instructions, and fail in both arms."""
    shutil.copytree(sdist(SERIES.base_version()) / "tests", tmp_path / "tests")
    shutil.copy(Path(__file__).with_name("gfx950_plugin.py"), tmp_path)
    # Two of them take a configuration from this model, which a directory stands for.
    opt = {"model_type": "opt", "architectures": ["OPTForCausalLM"], "dtype": "float16"}
    (tmp_path / "facebook/opt-125m").mkdir(parents=True)
    (tmp_path / "facebook/opt-125m/config.json").write_text(json.dumps(opt))

    def passing(disabled):
        env = launch.environment(VLLM_OVERLAY_DISABLE=disabled)
        env["PYTHONPATH"] += os.pathsep + str(tmp_path)
        options = ("-pgfx950_plugin", "--noconftest", "-n3", "-v", "--tb=line")
        command = (sys.executable, "-m", "pytest", *options, ROCM_SUITE)
        output = run(*command, env=env, cwd=tmp_path, check=False).stdout
        print(output)
        return set(re.findall(r"PASSED \S+::(.*\S)", output))

    with ThreadPoolExecutor() as pool:
        stock, patched = pool.map(passing, ["all", ""])
    assert patched == stock
    assert "test_sparse_attn_decode_gfx950_graph_replay" in patched
