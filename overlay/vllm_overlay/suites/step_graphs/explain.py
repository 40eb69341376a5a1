# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.overlay.paths.step_graphs import PATH
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.step_graphs import capture
from vllm.v1.worker.gpu.step_graphs.eligibility import why_not_sampling
from vllm_overlay.harness.outlook import Outlook, from_decisions

_CHANGES = {
    "KV connector": "Leave out --kv-transfer-config and --kv-offloading-size.",
    "multimodal input": "If you serve only text, pass --language-model-only.",
    "speculation|adaptive verification|drafter|Speculator": (
        "Draft with plain MTP, or leave out --speculative-config."
    ),
    "MetadataBuilder": "Leave out any --attention-backend and --kv-cache-dtype.",
}


def outlook(runner: GPUModelRunner) -> Outlook:
    if reason := capture.why_not_graphs(runner):
        PATH.report("none", reason)
    else:
        capture.report(max(capture.model_graphs(runner)), why_not_sampling(runner))
    return from_decisions(PATH.decisions, _CHANGES)
