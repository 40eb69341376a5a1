# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, only_for


def outlook(runner: GPUModelRunner) -> Outlook:
    module = "vllm.models.deepseek_v4.amd.rocm"
    layers = runner.compilation_config.static_forward_context.values()
    if not (own := [each for each in layers if type(each).__module__ == module]):
        return only_for("DeepSeek-V4 on AMD GPUs")
    from vllm.models.deepseek_v4.amd.dense_decode import ADVICE, why_not_dense

    compressed = (each for each in own if getattr(each, "compress_ratio", 1) > 1)
    reasons = dict.fromkeys(map(why_not_dense, compressed))
    choices = (f"ragged, because {each}" if each else "dense" for each in reasons)
    lines = [f"DeepSeek-V4 decode metadata: {each}." for each in choices]
    if None in reasons:
        return Outlook(True, lines)
    return Outlook(False, lines, [ADVICE[each] for each in reasons if each in ADVICE])
