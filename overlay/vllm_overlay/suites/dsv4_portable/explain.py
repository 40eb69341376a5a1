# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.overlay.paths.dsv4_portable import PATH
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, from_decisions, only_for


def outlook(runner: GPUModelRunner) -> Outlook:
    if PATH.decisions:
        return from_decisions(PATH.decisions)
    return only_for("DeepSeek-V4 on NVIDIA GPUs before Hopper")
