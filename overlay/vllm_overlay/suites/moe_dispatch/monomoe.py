# SPDX-License-Identifier: Apache-2.0
"""Time FlashInfer's MonoMoE, one kernel for Qwen3.5-35B's routed experts."""

import statistics
from functools import partial

import torch

from vllm.model_executor.layers.fused_moe.dispatch.block.parts import Pairing
from vllm.model_executor.layers.fused_moe.dispatch.block.reference import reference
from vllm.model_executor.layers.fused_moe.dispatch.block.trial import Trial
from vllm.overlay.timing import sample
from vllm.overlay.tunable import STOCK_ERROR, errors
from vllm_overlay.core.errors import OverlayError

_KIND = "fp8-block E=256 N=512 K=2048 top-k=8"
_MOST_TOKENS = 8


def microseconds(trials: list[Trial], rounds: int) -> float | None:
    """Without the router's GEMM and the shared expert, which it leaves to its caller.

    None if it does not take these calls, or does not build.
    """
    kind, x = trials[0].block.kind, trials[0].x
    if str(kind) != _KIND or kind.routed.pairing != Pairing.GATE_FIRST:
        return None
    from flashinfer.fused_moe import monomoe

    if len(x) > _MOST_TOKENS or not monomoe.has_monomoe():
        return None
    scratchpad = monomoe.alloc_scratchpad(x.device)

    def call(trial: Trial) -> partial[torch.Tensor]:
        routed, (logits, _) = trial.block.parts.routed, trial.block.runner.gate(trial.x)
        weights = *routed.up.tensors[:2], *routed.down.tensors[:2]
        inputs = trial.x, logits.bfloat16(), *weights, kind.router.top_k
        return partial(monomoe.mono_moe, *inputs, scratchpad=scratchpad)

    calls = list(map(call, trials))
    error = errors(calls[0](), reference(trials[0])[-1]).median()
    if not error <= STOCK_ERROR:
        raise OverlayError(f"FlashInfer's MonoMoE is {error:.2f} from FP32.")
    (times,) = sample([calls], rounds)
    return round(statistics.median(times), 1)
