# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.overlay.paths.step_graphs import PATH
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.step_graphs import capture
from vllm.v1.worker.gpu.step_graphs.eligibility import why_not_sampling
from vllm_overlay.harness.outlook import Outlook, from_decisions


def outlook(runner: GPUModelRunner) -> Outlook:
    if reason := capture.why_not_graphs(runner):
        PATH.report("none", reason)
    else:
        capture.report(max(capture.model_graphs(runner)), why_not_sampling(runner))
    return from_decisions(PATH)
