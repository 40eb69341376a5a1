# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `decode-mhc`."""

import shutil
from collections.abc import Iterator

from vllm.model_executor.kernels.decode_mhc import trial
from vllm.overlay.paths.decode_mhc import PATH
from vllm_overlay.harness.finding import Finding
from vllm_overlay.suites.decode_mhc.inputs import call, installed


def findings(device: str = "cpu") -> Iterator[Finding]:
    if device == "cpu" and not shutil.which("g++"):
        yield Finding("decode mHC: needs g++", "", "", None)
        return
    inputs = trial.random_inputs(2, 1024, device)
    with installed(1024, device):
        error = trial.error(call(inputs), inputs)
    passed = error < trial.TOLERANCE and PATH.calls["mhc"] > 0
    yield Finding("decode mHC", "-", f"error {error:.4f}", passed)
