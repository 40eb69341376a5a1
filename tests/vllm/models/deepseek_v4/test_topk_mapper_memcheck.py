# SPDX-License-Identifier: Apache-2.0
"""compute-sanitizer on the top-k mappers, with a padded row as FULL graphs leave it."""

import sys
from pathlib import Path

import pytest

from tests.sandbox import run, sanitized
from vllm_overlay.core import launch

pytestmark = pytest.mark.gpu


def memcheck(which, check):
    options = ("--destroy-on-device-error=kernel", "--report-api-errors=no")
    options += ("--show-backtrace=no", "--print-limit=0")
    script = Path(__file__).with_name("map_padded_rows.py")
    command = sanitized("memcheck", *options, sys.executable, script, which)
    # Otherwise a stray read lands in torch's pool, which counts as allocated.
    env = launch.environment(PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    return run(*command, env=env, check=check).stdout


def test_both_stock_mappers_read_out_of_bounds():
    report = memcheck("stock", check=False)
    assert "Invalid __global__ read" in report
    assert " at kernel" in report
    assert " at _compute_global_topk_indices_and_lens_kernel" in report


def test_the_patched_mappers_are_clean():
    report = memcheck("patched", check=True)
    assert "Both ran." in report and " 0 errors" in report
