# SPDX-License-Identifier: Apache-2.0
"""The kernels' own tests pass with the PTX for older GPUs, under compute-sanitizer.

The MoE block has such a test among its formats.
"""

import os
import sys
from pathlib import Path

import pytest

from tests import older_builds
from tests.marks import needs_block
from tests.sandbox import run, sanitized

pytestmark = [pytest.mark.gpu, pytest.mark.full, needs_block]
KERNELS = Path(__file__).parents[1]
# By the start of the kernels' names: the tests' place, and words in their names.
TESTS = {
    "decode_attention": ("attention/decode", "fp32s_attention or cache_are_stocks"),
    "linear_gemv": ("gemv/test_dense.py", "fp64s or so_is_that"),
    "fused_": ("fusions", "no_further or vllms_in_fp32"),
    "decode_gdn": ("test_decode_gdn.py", "follows_fp32 or more_blocks"),
    "draft_head": ("test_draft_head.py", "largest_logit"),
}


@pytest.mark.parametrize("capability", older_builds.CAPABILITIES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_they_are_right_and_the_sanitizer_finds_nothing(tool, capability):
    files = [KERNELS / file for file, _ in TESTS.values()]
    words = " or ".join(own for _, own in TESTS.values())
    command = sanitized(
        tool,
        *(f"--kernel-name=kns={name}" for name in TESTS),
        "--report-api-errors=no",  # cuda.bindings asks for newer functions.
        *(sys.executable, "-m", "pytest", *files, "-k", words),
    )
    variables = older_builds.variables(capability)
    variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    print(run(*command, env=os.environ | variables).stdout)
