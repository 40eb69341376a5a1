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

from tests.repos import append
from tests.sandbox import PATCHED_FILES, ROOT, SERIES, run
from vllm_overlay.core import launch
from vllm_overlay.core.text import read_entries
from vllm_overlay.harness.cpu import ENVIRONMENT

LISTS = ROOT.glob("overlay/vllm_overlay/suites/*/upstream-tests")
# A patched file ends in a colon. A test that takes a minute or more ends in "slow".
LINES = [line for file in LISTS for line in read_entries(file)]
QUICK = {line for line in LINES if line.endswith(".py")}
SLOW = {line.split()[0] for line in LINES if line.endswith(" slow")}
ROCM_SUITE = "tests/kernels/attention/test_rocm_triton_attn_dsv4.py"
GRAPH_REPLAY = "test_sparse_attn_decode_gfx950_graph_replay"
# vLLM collects garbage for about a second after each test, to free GPU memory.
NO_CLEAN_UP = """
@pytest.fixture()
def should_do_global_cleanup_after_test():
    return False
"""


def test_every_patched_file_is_listed():
    listed = {line.removesuffix(":") for line in LINES if line.endswith(":")}
    assert listed >= {path for path in PATCHED_FILES if path.endswith(".py")}


@pytest.mark.full
@pytest.mark.parametrize(
    ("suites", "least"), [(QUICK, 500), (SLOW, 2)], ids=["quick", "slow"]
)
def test_upstream_tests_fail_only_where_stock_does(sdist, tmp_path, suites, least):
    """Some cases ask for a GPU or a model, and fail without the patches too."""
    # Away from the source, which would otherwise be imported in place of the wheel.
    shutil.copytree(sdist(SERIES.release()) / "tests", tmp_path / "tests")
    append(tmp_path / "tests/conftest.py", NO_CLEAN_UP)
    files = sorted(suites)
    present = [file for file in files if (tmp_path / file).exists()]
    assert present == files or SERIES.release() != SERIES.base_version()

    def failures(disabled, *options):
        env = launch.environment(**ENVIRONMENT, VLLM_OVERLAY_DISABLE=disabled)
        env["GLOO_SOCKET_IFNAME"] = "lo"
        if suites is QUICK:
            del env["VLLM_HOST_IP"]  # One test expects its default, and none listens.
        command = (sys.executable, "-m", "pytest", "-qs", "--tb=line", *options)
        done = run(*command, *present, env=env, cwd=tmp_path, check=False)
        assert done.returncode in (0, 1), done.stdout + done.stderr
        return done, set(
            re.findall(r"^(?:FAILED|ERROR) (tests/\S+)", done.stdout, re.M)
        )

    done, failed = failures("")
    assert "applied: overlay-hooks" in done.stderr
    assert int(re.findall(r"(\d+) passed", done.stdout)[-1]) >= least
    if failed:
        assert failed - failures("all", "--last-failed")[1] == set()


@pytest.fixture
def rocm_suite(sdist, tmp_path):
    """Return pytest's output for vLLM's ROCm tests, with some patches disabled."""
    shutil.copytree(sdist(SERIES.release()) / "tests", tmp_path / "tests")
    shutil.copy(Path(__file__).with_name("gfx950_plugin.py"), tmp_path)
    # Two of them take a configuration from this model, which a directory stands for.
    opt = {"model_type": "opt", "architectures": ["OPTForCausalLM"], "dtype": "float16"}
    (tmp_path / "facebook/opt-125m").mkdir(parents=True)
    (tmp_path / "facebook/opt-125m/config.json").write_text(json.dumps(opt))

    def output(disabled, *options):
        env = launch.environment(VLLM_OVERLAY_DISABLE=disabled)
        env["PYTHONPATH"] += os.pathsep + str(tmp_path)
        command = (sys.executable, "-m", "pytest", "-pgfx950_plugin", "--noconftest")
        done = run(*command, *options, ROCM_SUITE, env=env, cwd=tmp_path, check=False)
        print(done.stdout)
        assert done.returncode in (0, 1), done.stderr
        return done.stdout

    return output


@pytest.mark.full
@pytest.mark.parametrize("disabled", ["all", ""])
def test_upstream_rocm_tests_load_with_and_without_the_patches(rocm_suite, disabled):
    assert GRAPH_REPLAY in rocm_suite(disabled, "--collect-only")


@pytest.mark.gpu
def test_upstream_rocm_tests_fare_as_on_stock(rocm_suite):
    """Some need AITER or an AMD GPU's instructions, and fail in both arms."""

    def passing(disabled):
        output = rocm_suite(disabled, "-n3", "-v", "--tb=line")
        return set(re.findall(r"PASSED \S+::(.*\S)", output))

    with ThreadPoolExecutor() as pool:
        stock, patched = pool.map(passing, ["all", ""])
    assert patched == stock
    assert GRAPH_REPLAY in patched
