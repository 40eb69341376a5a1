# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `decode-attention`."""

import shutil
from collections.abc import Iterator

import torch

from vllm.model_executor.kernels.attention.decode.trial import Trial
from vllm.overlay.paths.decode_attention import PATH
from vllm_overlay.harness.cpu_cuda import kernels_on
from vllm_overlay.harness.finding import Finding
from vllm_overlay.suites.decode_attention.inputs import (
    TOLERANCE,
    Heads,
    attention_layer,
)


def findings(device: str = "cpu") -> Iterator[Finding]:
    if device == "cpu" and not shutil.which("g++"):
        yield Finding("decode attention: needs g++", "", "", None)
        return
    with kernels_on(device) as card:
        has_fp8 = card.has_fp8
    for route, heads, queries in (
        ("attend", Heads(8, 2, 128), 1),
        ("tiled", Heads(8, 1, 64, is_fp8=has_fp8), 4),
    ):
        with attention_layer(heads, torch.bfloat16, device, 16, queries) as layer:
            trial = Trial.make(layer, torch.bfloat16, device, (700, 21), [queries] * 2)
            error = trial.error(trial.run())
        passed = error < TOLERANCE and PATH.calls[route] > 0
        name = "decode attention" + " for drafts" * (queries > 1)
        yield Finding(name, "-", f"error {error:.4f}", passed)
