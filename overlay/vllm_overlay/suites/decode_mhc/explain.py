# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.model_executor.kernels.decode_mhc import hooks
from vllm.overlay.paths.decode_mhc import PATH
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, from_decisions, only_for


def outlook(runner: GPUModelRunner) -> Outlook:
    for hidden in hooks.candidates(runner.vllm_config, runner.get_model()):
        hooks.report(hidden)
    return from_decisions(PATH.decisions) if PATH.decisions else only_for("DeepSeek-V4")
