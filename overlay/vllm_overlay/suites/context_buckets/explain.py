# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.overlay.paths.context_buckets import PATH
from vllm.v1.worker.gpu.context_buckets import ARCHITECTURES
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, from_decisions, only_for


def outlook(runner: GPUModelRunner) -> Outlook:
    if runner.model_config.architecture not in ARCHITECTURES:
        return only_for("DeepSeek-V3.2, V4, V4.1 and GLM-5")
    unasked = {"No context buckets, because no batch has a FULL graph.": False}
    return from_decisions(PATH.decisions or unasked)
