# SPDX-License-Identifier: Apache-2.0
"""Our kernels build for Ampere and Ada. The indexer's have a test of their own."""

import json
import os
import sys
from pathlib import Path

from tests.sandbox import run


def test_the_kernels_fit_each_gpus_shared_memory():
    # A process of its own, because the interpreter replaces the compiler.
    env = dict(os.environ, TRITON_INTERPRET="0")
    done = run(sys.executable, Path(__file__).with_name("build_kernels.py"), env=env)
    built = json.loads(done.stdout.splitlines()[-1])
    assert {(capability, name) for capability, name, _ in built} == {
        (capability, f"portable_{name}")
        for capability in (80, 86, 89)
        for name in ("compress", "quantize_queries", "prenorm_gemm")
    }
    assert max(shared for *_, shared in built) <= 99 << 10
