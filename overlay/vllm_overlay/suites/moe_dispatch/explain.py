# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.overlay.paths.moe_dispatch import PATH
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, from_decisions, only_for
from vllm_overlay.suites.moe_dispatch.block_models import has_block
from vllm_overlay.suites.moe_dispatch.layer_kinds import moe_runners

_CHANGES = {
    "CALIBRATE is 0": "Unset VLLM_OVERLAY_MOE_CALIBRATE.",
    "not calibrated": "Run `vllm-overlay calibrate MODEL` on that GPU.",
    "needs vLLM": "Upgrade vLLM.",
    "vLLM chose": "Leave out any --moe-backend, or try --moe-backend triton.",
    "expert parallelism|all-to-all|between ranks": (
        "Leave out --enable-expert-parallel."
    ),
    "not a multiple": "Use fewer tensor-parallel ranks.",
    "not 16-bit": "Pass --dtype bfloat16.",
}


def outlook(runner: GPUModelRunner) -> Outlook:
    """The GEMV has made its choices while the model was built."""
    if not (layers := moe_runners(runner.vllm_config)):
        return only_for("models with MoE layers")
    like = _plan_blocks(runner, layers) or {"by": "gemv"}
    return from_decisions(PATH.decisions, _CHANGES, **like)


def _plan_blocks(runner: GPUModelRunner, layers: list[MoERunner]) -> dict[str, str]:
    """As a worker would, but for the trial on the card."""
    if not has_block():
        PATH.report("no fused block", "it needs vLLM 0.36.0 or later")
        return {}
    from vllm.model_executor.layers.fused_moe.dispatch.block import hook

    if reason := hook.why_not_engine(runner.vllm_config):
        PATH.report("no fused block", reason)
        return {}
    from vllm.model_executor.layers.fused_moe.dispatch.block import start

    like: dict[str, str] = {}
    for kind, blocks in start.find_blocks(layers).items():
        if (sizes := start.planned_sizes(blocks[0])) is None:
            PATH.report("fused block wherever the first start finds it faster", of=kind)
        elif sizes:
            start.report_sizes(kind, sizes)
        else:
            continue
        like = like or {"by": "block", "format": kind.format}
    return like
