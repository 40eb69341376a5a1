# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `dsv4-indexer`."""

from collections.abc import Iterator

from vllm.model_executor.kernels.attention.dsa.decode_indexer.hooks import calls
from vllm_overlay.harness.finding import Finding
from vllm_overlay.suites.dsv4_indexer.step import ROUNDING, Step, causal


def findings(device: str = "cpu") -> Iterator[Finding]:
    step = Step([causal(3000, 2), [0, -1]], device)
    for route in ("fused", "tiled"):
        before = calls[route]
        step.indices.fill_(-2)
        step(route)
        error = step.error()
        passed = error < ROUNDING and calls[route] == before + 1
        what = f"{route} top-k, distance from FP32's"
        yield Finding(what, "needs DeepGEMM", f"{error:.1e}", passed)
