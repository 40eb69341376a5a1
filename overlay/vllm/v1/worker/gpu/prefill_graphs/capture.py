# SPDX-License-Identifier: Apache-2.0
"""Capture the prefill graphs at start-up, through vLLM's own graph manager."""

from __future__ import annotations

import copy
import time
import weakref
from typing import TYPE_CHECKING, NamedTuple

import torch

from vllm.config import CUDAGraphMode
from vllm.overlay.paths.prefill_graphs import PATH
from vllm.overlay.ranks import on_any_rank
from vllm.overlay.reasons import Reason, Unsupported, failure, refuse_for, refuse_if
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.prefill_graphs import eligibility, sizes
from vllm.v1.worker.gpu.prefill_graphs.attention import padded_groups
from vllm.v1.worker.gpu.prefill_graphs.replay import PrefillGraphs
from vllm.v1.worker.gpu.prefill_graphs.skipped import SkippedCode

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

# In a graph of the whole model, each costs a little even when it is empty.
_MOST_REQUESTS = 128
_SIZES_ADVICE = "Leave out the options that set CUDA graph sizes."
# vLLM may capture twice, first only to see how much memory that takes.
_measured: weakref.WeakKeyDictionary[GPUModelRunner, list[int]] = (
    weakref.WeakKeyDictionary()
)


class Plan(NamedTuple):
    # Ascending.
    sizes: list[int]
    # Why the graphs are in pieces, if they are.
    in_pieces: str | None
    skipped: SkippedCode

    def report(self, cost: str = "") -> None:
        form = "in pieces" if self.in_pieces else "whole"
        choice = f"steps of up to {self.sizes[-1]} tokens, {form}{cost}"
        PATH.report(choice, self.in_pieces, on=True)


def capture_prefill_graphs(runner: GPUModelRunner, profile_only: bool) -> None:
    """Every rank calls this once vLLM has captured its own. It logs its choice."""
    runner.cudagraph_manager.prefill_graphs = None
    start = time.perf_counter()
    try:
        plan = _measure(runner, make_plan(runner))
        runner.cudagraph_manager.prefill_graphs = _capture(runner, plan)
    except Unsupported as refusal:
        PATH.report("none", refusal.reason)
    # Such as too little free memory. The engine works without them.
    except Exception as error:
        if runner.parallel_config.tensor_parallel_size > 1:
            # The other ranks are waiting in a collective of the model.
            error.add_note("To start without them: VLLM_OVERLAY_PREFILL_GRAPHS=off")
            raise
        cause = failure("the capture failed", error).partition("\n")[0]
        PATH.report("none", cause, warn=True)
    else:
        if not profile_only:
            plan.report(f", captured in {time.perf_counter() - start:.1f} s")


def make_plan(runner: GPUModelRunner) -> Plan:
    """It raises `Unsupported` on all ranks or on none."""
    refuse_for(on_any_rank(eligibility.why_not_graphs(runner)))
    in_pieces = on_any_rank(eligibility.why_not_whole(runner))
    groups = () if in_pieces else eligibility.groups_of(runner)
    layers = [each for g in groups for each in eligibility.layers_of(runner, g)]
    skipped = SkippedCode(runner.get_model(), layers)
    refuse_for(on_any_rank(skipped.why_needed()))
    possible = sizes.possible(runner.vllm_config)
    if in_pieces:
        theirs = runner.compilation_config.max_prefill_cudagraph_capture_tokens
        possible = [each for each in possible if each > theirs]
    refuse_if(not possible, Reason("vLLM's own cover every size", _SIZES_ADVICE))
    return Plan(possible, in_pieces, skipped)


def _measure(runner: GPUModelRunner, plan: Plan) -> Plan:
    if not sizes.is_measured(runner.vllm_config):
        return plan
    if runner not in _measured:
        _measured[runner] = sizes.worthwhile(runner, plan.sizes)
    refuse_if(not _measured[runner], "none would pay for its padding and its memory")
    return plan._replace(sizes=_measured[runner])


def _capture(runner: GPUModelRunner, plan: Plan) -> PrefillGraphs:
    if plan.in_pieces:
        mode, groups, most = CUDAGraphMode.PIECEWISE, runner.attn_groups, 0
    else:
        mode, groups = CUDAGraphMode.FULL, padded_groups(runner.attn_groups)
        most = min(runner.max_num_reqs, _MOST_REQUESTS)
    descriptors = [
        BatchExecutionDescriptor(mode, tokens, min(tokens, most) or None)
        for tokens in plan.sizes
    ]
    manager = copy.copy(runner.cudagraph_manager)
    manager.graphs, manager._capture_descs = {}, {mode: descriptors[::-1]}
    manager.hidden_states, manager.aux_hidden_states = None, []
    manager._max_full_descs_to_capture = manager._capture_mem_samples = None
    manager.pool = torch.cuda.graph_pool_handle()
    manager.capture(
        runner.model,
        runner.model_state,
        runner.input_buffers,
        None,
        runner.block_tables,
        groups,
        runner.kv_cache_config,
        use_aux_hidden_state_outputs=runner.use_aux_hidden_state_outputs,
        progress_bar_desc="Capturing larger prefill CUDA graphs",
    )
    is_linear = not plan.in_pieces and eligibility.has_linear_attention(runner)
    return PrefillGraphs(manager, descriptors, groups, is_linear, plan.skipped)
