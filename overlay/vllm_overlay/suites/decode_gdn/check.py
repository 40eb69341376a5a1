# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `decode-gdn`."""

import shutil
from collections.abc import Iterator
from functools import partial

import torch

from vllm.model_executor.kernels.decode_gdn import trial
from vllm.model_executor.kernels.decode_gdn.launch import Gdn
from vllm.overlay.tunable import ROUNDING, errors
from vllm_overlay.harness.cpu_cuda import kernels_on
from vllm_overlay.harness.finding import Finding


def findings(device: str = "cpu") -> Iterator[Finding]:
    if device == "cpu" and not shutil.which("g++"):
        yield Finding("gated delta net: needs g++", "", "", None)
        return
    kind = Gdn(torch.bfloat16, 256, 2, 4)
    weights, step = (
        trial.random_weights(kind, device),
        trial.random_step(kind, 2, device),
    )
    expected = trial.exact(kind, weights, step)
    with kernels_on(device):
        run = partial(kind, weights, readers=kind.new_readers(step.slots.device))
        outputs = trial.results(step, run)
    error = torch.cat(list(map(errors, outputs, expected))).max()
    yield Finding("gated delta net", "-", f"error {error:.4f}", bool(error < ROUNDING))
