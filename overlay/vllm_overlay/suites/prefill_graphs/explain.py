# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.overlay.paths.prefill_graphs import PATH
from vllm.overlay.reasons import Unsupported
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.prefill_graphs import capture, sizes
from vllm_overlay.harness.outlook import Outlook, from_decisions


def outlook(runner: GPUModelRunner) -> Outlook:
    try:
        plan = capture.make_plan(runner)
    except Unsupported as refusal:
        PATH.report("none", refusal.reason)
    else:
        is_measured = sizes.is_measured(runner.vllm_config)
        plan.report(", as far as the start finds that they pay" if is_measured else "")
    return from_decisions(PATH)
