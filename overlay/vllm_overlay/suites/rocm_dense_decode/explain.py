# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, from_decisions, only_for

_CHANGES = {
    "AITER": "Unset VLLM_ROCM_USE_AITER.",
    "heads are not a multiple": "Use fewer tensor-parallel ranks.",
    "need vLLM": "Upgrade vLLM.",
}


def outlook(runner: GPUModelRunner) -> Outlook:
    module = "vllm.models.deepseek_v4.amd.rocm"
    layers = runner.compilation_config.static_forward_context.values()
    if not (own := [each for each in layers if type(each).__module__ == module]):
        return only_for("DeepSeek-V4 on AMD GPUs")
    from vllm.models.deepseek_v4.amd.dense_decode import why_not_dense

    decisions = {}
    for layer in own:
        if getattr(layer, "compress_ratio", 1) > 1:
            reason = why_not_dense(layer)
            choice = f"ragged, because {reason}" if reason else "dense"
            decisions[f"DeepSeek-V4 decode metadata: {choice}."] = not reason
    return from_decisions(decisions, _CHANGES)
