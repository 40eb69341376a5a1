# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `step-fusions`."""

import shutil
from collections.abc import Iterator

import torch

from vllm.model_executor.kernels.fusions import trial
from vllm.model_executor.kernels.fusions.launch import Small
from vllm.overlay.tunable import ROUNDING, errors
from vllm.platforms import current_platform
from vllm_overlay.harness.cpu_cuda import kernels_on
from vllm_overlay.harness.finding import Finding


def findings(device: str = "cpu") -> Iterator[Finding]:
    name = "norms, SwiGLU and rotary embeddings"
    if device == "cpu" and not shutil.which("g++"):
        yield Finding(f"{name}: needs g++", "", "", None)
        return
    current_platform.import_ir_kernels()  # Stock's, which an engine would have loaded.
    with kernels_on(device) as card:
        outputs = list(trial.outputs(Small(torch.bfloat16, card.has_fp8), device))
    stock = torch.cat(
        [errors(each.stock, each.fp32).flatten() for each in outputs]
    ).max()
    ours = torch.cat(
        [errors(own, each.fp32).flatten() for each in outputs for own in each.ours]
    ).max()
    yield Finding(
        name, f"error {stock:.4f}", f"error {ours:.4f}", bool(ours < ROUNDING)
    )
