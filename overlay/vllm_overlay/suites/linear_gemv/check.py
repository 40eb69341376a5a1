# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `linear-gemv`."""

import shutil
from collections.abc import Iterator

import torch

from vllm.model_executor.kernels.gemv.dense.hooks import try_gemv
from vllm_overlay.harness.finding import Finding
from vllm_overlay.suites.linear_gemv.inputs import TOLERANCE, installed, make_weights


def findings(device: str = "cpu") -> Iterator[Finding]:
    if device == "cpu" and not shutil.which("g++"):
        yield Finding("linear GEMV: needs g++", "", "", None)
        return
    weights = make_weights(160, 256, torch.float8_e4m3fn, device)
    x = make_weights(3, 256, torch.bfloat16, device).values
    with installed(weights, x.dtype):
        output = try_gemv(x, *weights)
    error = torch.inf if output is None else weights.error(output, x)
    yield Finding(
        "linear GEMV, block FP8", "-", f"error {error:.4f}", error < TOLERANCE
    )
