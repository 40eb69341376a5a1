# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.model_executor.kernels.attention.single_query import hook, start
from vllm.overlay.paths.decode_attention import PATH
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, from_decisions, only_for

_CHANGES = {"KV cache is": "Leave out --kv-cache-dtype."}


def outlook(runner: GPUModelRunner) -> Outlook:
    for kernels in start.find_kinds(hook.candidates(runner.vllm_config)):
        start.report(kernels)
    if not PATH.decisions:
        return only_for("models with multi-head or grouped-query attention")
    return from_decisions(PATH.decisions, _CHANGES)
