# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.overlay.paths.context_buckets import PATH
from vllm.overlay.reasons import USE_GRAPHS, Reason
from vllm.v1.worker.gpu.context_buckets import ARCHITECTURES
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, from_decisions


def outlook(runner: GPUModelRunner) -> Outlook:
    if runner.model_config.architecture in ARCHITECTURES and not PATH.decisions:
        PATH.report("none", Reason("no batch has a FULL graph", USE_GRAPHS))
    return from_decisions(PATH)
