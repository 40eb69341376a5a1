# SPDX-License-Identifier: Apache-2.0
"""vLLM's own tests of the files that we patch, run through the overlay."""

import re
import shutil
import sys

from tests.sandbox import SERIES, run
from vllm_overlay import launch
from vllm_overlay.cpu import ENVIRONMENT

# Those that need no GPU and no model.
SUITES = ["tests/test_envs.py"]


def test_upstream_tests_pass_through_the_overlay(sdist, tmp_path):
    # Away from the source, which would otherwise be imported in place of the wheel.
    shutil.copytree(sdist(SERIES.base_version()) / "tests", tmp_path / "tests")
    env = launch.environment(**ENVIRONMENT)
    del env["VLLM_HOST_IP"]  # One of the tests expects its default.
    done = run(sys.executable, "-m", "pytest", "-qs", *SUITES, env=env, cwd=tmp_path)
    assert "applied: overlay-hooks" in done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 20
