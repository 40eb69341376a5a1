# SPDX-License-Identifier: Apache-2.0
"""Our kernels build for Ampere and Ada. The indexer's have a test of their own."""

import json

from tests.targets import build_kernels

KERNELS = (
    *("compress", "quantize_queries", "prenorm_gemm"),
    *("gather_keys", "score_keys", "widen_keys", "attend"),
)


def test_the_kernels_fit_each_gpus_shared_memory():
    output = build_kernels(__file__)
    built = json.loads(output[-1])
    assert {(capability, name) for capability, name, _ in built} == {
        (capability, f"portable_{name}")
        for capability in (80, 86, 89)
        for name in KERNELS
    }
    assert max(shared for *_, shared in built) <= 99 << 10
