# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.overlay.paths.moe_dispatch import PATH
from vllm.overlay.reasons import Reason
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, foresee, from_decisions
from vllm_overlay.suites.moe_dispatch.block_models import has_block
from vllm_overlay.suites.moe_dispatch.layer_kinds import moe_runners


def outlook(runner: GPUModelRunner) -> Outlook:
    """The GEMV has made its choices while the model was built."""
    if has_block():
        for blocks, is_timed in foresee(PATH, runner).items():
            if is_timed or blocks.first.sizes:
                return from_decisions(PATH, by="block", format=blocks.kind.format)
    elif moe_runners(runner.vllm_config):
        reason = Reason("it needs vLLM 0.36.0 or later", "Upgrade vLLM.")
        PATH.report(PATH.otherwise, reason)
    return from_decisions(PATH, by="gemv")
