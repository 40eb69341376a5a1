# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `decode-attention`."""

import shutil
from collections.abc import Iterator

import torch

from vllm.model_executor.kernels.attention.single_query.trial import Trial
from vllm.overlay.paths.decode_attention import PATH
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
    with attention_layer(Heads(8, 2, 128), torch.bfloat16, device, sms=16) as layer:
        trial = Trial.make(layer, torch.bfloat16, device, (700, 21))
        error = trial.error(trial.run())
    passed = error < TOLERANCE and PATH.calls["attend"] > 0
    yield Finding("decode attention", "-", f"error {error:.4f}", passed)
