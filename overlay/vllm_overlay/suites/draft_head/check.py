# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `draft-head`."""

import shutil
from collections.abc import Iterator

import torch

from vllm.overlay.paths.draft_head import PATH
from vllm_overlay.harness.finding import Finding
from vllm_overlay.suites.draft_head.inputs import attached, sharing_a_head


def findings(device: str = "cpu") -> Iterator[Finding]:
    if device == "cpu" and not shutil.which("g++"):
        yield Finding("draft head: needs g++", "", "", None)
        return
    values = torch.randn(1008, 128, generator=torch.Generator().manual_seed(0))
    x, weights = values.to(device, torch.bfloat16).split([8, 1000])
    models = sharing_a_head(weights)
    with attached(models):
        drafts, exact = (models[name](x).argmax(1) for name in ("drafter", "target"))
    wrong = int((drafts != exact).sum())
    passed = not wrong and PATH.calls["shortlist"] > 0
    yield Finding("drafts that are not the exact head's", "-", f"{wrong} of 8", passed)
