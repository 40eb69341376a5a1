# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.overlay.paths.linear_gemv import PATH
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, foresee, from_decisions


def outlook(runner: GPUModelRunner) -> Outlook:
    stored = (each.kind.stored for each in foresee(PATH, runner))
    largest = max(stored, key=lambda each: sum(each.sizes()), default=None)
    return from_decisions(PATH, format=largest.layout.format if largest else "")
