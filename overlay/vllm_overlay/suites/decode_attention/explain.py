# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.overlay.paths.decode_attention import PATH
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import (
    AutoRegressiveSpeculator,
)
from vllm_overlay.harness.outlook import Outlook, foresee, from_decisions

_SEVERAL = "a step that verifies drafts has several queries a request"


def outlook(runner: GPUModelRunner) -> Outlook:
    served = {layer for each in foresee(PATH, runner) for layer in each.layers}
    found = from_decisions(PATH)
    if not (found.active and runner.speculative_config):
        return found
    drafter, layers = (
        runner.speculator,
        runner.compilation_config.static_forward_context,
    )
    # From its second draft on, such a drafter has one query a request.
    if (
        isinstance(drafter, AutoRegressiveSpeculator)
        and drafter.num_speculative_steps > 1
        and any(layers[name].impl in served for name in drafter.draft_attn_layer_names)
    ):
        return Outlook(
            True, [*found.lines, f"Only the drafter gains, because {_SEVERAL}."]
        )
    lines = [f"{PATH.title}: stock, because {_SEVERAL}."]
    return Outlook(False, lines, ["Leave out --speculative-config."])
