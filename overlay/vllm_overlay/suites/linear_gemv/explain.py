# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.model_executor.kernels.gemv.dense.hooks import why_not_engine
from vllm.model_executor.kernels.gemv.dense.kinds import find_kinds
from vllm.overlay.paths.linear_gemv import PATH
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, from_decisions


def outlook(runner: GPUModelRunner) -> Outlook:
    formats = []
    if reason := why_not_engine(runner.vllm_config):
        PATH.report("off", reason)
    else:
        for kind in find_kinds(runner.get_model(), runner.model_config.dtype):
            PATH.report("wherever the first start finds it faster", of=kind)
            formats.append((sum(kind.stored.sizes()), kind.stored.layout.format))
    return from_decisions(PATH.decisions, format=max(formats, default=(0, ""))[1])
