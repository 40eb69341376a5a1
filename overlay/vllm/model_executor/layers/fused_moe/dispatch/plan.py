# SPDX-License-Identifier: Apache-2.0
"""The choice between GEMV, DeepGEMM and stock, for a layer and for each call."""

import sys
from dataclasses import astuple, replace
from functools import partial

import torch

import vllm.envs as envs
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.dispatch import table
from vllm.model_executor.layers.fused_moe.dispatch.bypassed import with_delegates
from vllm.model_executor.layers.fused_moe.dispatch.deep_gemm import MoEDeepGemm
from vllm.model_executor.layers.fused_moe.dispatch.eligibility import (
    Experts,
    why_not_call,
    why_not_deep_gemm,
    why_not_layer,
)
from vllm.model_executor.layers.fused_moe.dispatch.gemv import MAX_TOKENS, moe_gemv
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.model_executor.layers.fused_moe.dispatch.shared import shared_gemv
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.overlay.device import current_device
from vllm.overlay.paths.moe_dispatch import PATH
from vllm.overlay.reasons import Reason, setting
from vllm.overlay.watch import Verdict, why_altered

_EVERY_SIZE = range(1, sys.maxsize)


class MoEDispatchPlan:
    """Runs those calls of one layer whose token count is in a calibrated range."""

    def __init__(
        self,
        kernel: mk.FusedMoEKernel,
        shape: MoEShape,
        window: table.Window,
        deep_gemm: MoEDeepGemm | None = None,
    ) -> None:
        self.experts: Experts = kernel.fused_experts
        stock = partial(with_delegates, kernel.impl)
        self._stock = Verdict(stock, lambda: why_altered(stock()))
        self.shape = shape
        self.window = window
        self.deep_gemm = deep_gemm
        # This layer's share of `PATH.calls`.
        self.gemv_calls = 0
        self.deep_gemm_calls = 0
        self._shared_is_pending = window.eager > 0

    def try_apply(
        self,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: MoEActivation,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        shared_experts: SharedExperts | None = None,
    ) -> torch.Tensor | None:
        """Return the layer's output, or None if stock has to compute it."""
        # Under tracing, M is symbolic and one graph would serve every size.
        if torch.compiler.is_compiling():
            return None
        # The first call is vLLM's profile run, when all weights are in place.
        if shared_experts is not None and self._shared_is_pending:
            self._shared_is_pending = False
            # A weight reload builds a new plan, and keeps the shared expert's module.
            if shared_experts.gemv is None:
                dtype = self.experts.moe_config.in_dtype
                shared_experts.gemv = shared_gemv(shared_experts._layer, dtype)
        num_tokens = hidden_states.shape[0]
        if 1 <= num_tokens <= min(self.window.captured, MAX_TOKENS):
            deep_gemm = None
            if num_tokens > self.window.eager and not _is_capturing(hidden_states):
                return None
        else:
            deep_gemm = self.deep_gemm
            if deep_gemm is None or num_tokens < deep_gemm.sizes.start:
                return None
            if _is_capturing(hidden_states):
                return None
        reason = why_not_call(
            self.experts,
            self.shape,
            hidden_states,
            w1,
            w2,
            topk_weights,
            topk_ids,
            activation,
            expert_map,
            apply_router_weight_on_input,
        )
        if reason := reason or self._stock.reason():
            PATH.report("stock", reason, of=self.shape)
            return None
        if deep_gemm is not None:
            deep_gemm.prepare(hidden_states, w1, w2, topk_weights, topk_ids)
            if num_tokens not in deep_gemm.sizes:
                return None
            self.deep_gemm_calls += 1
            PATH.count("deepgemm")
            return deep_gemm(hidden_states, w1, w2, topk_weights, topk_ids)
        self.gemv_calls += 1
        PATH.count("gemv")
        return moe_gemv(
            self.shape,
            hidden_states,
            w1,
            self.experts.w1_scale,
            w2,
            self.experts.w2_scale,
            topk_weights,
            topk_ids,
            self.experts.activation_config.clamp_limit,
        )


def with_dispatch_plan(kernel: mk.FusedMoEKernel) -> mk.FusedMoEKernel:
    """Attach a plan to a newly built FP8 MoE kernel, if it can have one."""
    if not hasattr(kernel, "dispatch_plan"):  # Only vLLM's own class has the hook.
        return kernel
    config = kernel.moe_config
    shape = MoEShape(
        config.num_local_experts,
        config.intermediate_size_per_partition,
        config.hidden_dim,
        config.experts_per_token,
    )
    window = _choose_window(kernel, shape)
    if isinstance(window, str):
        PATH.report("stock", window, of=shape)
        return kernel
    deep_gemm = None
    if window.captured:
        PATH.report(
            f"GEMV up to M={window.captured} in CUDA graphs and M={window.eager} in "
            "eager calls",
            of=shape,
            route="gemv",
        )
        moe_gemv.register_warmup(shape, window.captured, config.in_dtype)
    if sizes := window.deepgemm:
        limits = "" if sizes == _EVERY_SIZE else f" from M={sizes[0]} to M={sizes[-1]}"
        PATH.report(f"DeepGEMM in eager calls{limits}", of=shape)
        deep_gemm = MoEDeepGemm(kernel, shape, sizes)
    kernel.dispatch_plan = MoEDispatchPlan(kernel, shape, window, deep_gemm)
    return kernel


def _choose_window(kernel: mk.FusedMoEKernel, shape: MoEShape) -> table.Window | str:
    """Return the token counts that each kernel takes, or why stock takes all."""
    backend = envs.VLLM_OVERLAY_MOE_BACKEND
    if backend == "upstream":
        return setting("VLLM_OVERLAY_MOE_BACKEND", backend)
    if reason := why_not_layer(kernel, shape):
        return reason
    if backend == "gemv":
        return table.Window(eager=MAX_TOKENS, captured=MAX_TOKENS)
    device = current_device().name
    if backend == "deepgemm":
        window = table.Window(eager=0, captured=0, deepgemm=_EVERY_SIZE)
    elif calibrated := table.find_window(device, shape):
        window = calibrated
    else:
        return Reason(
            f"this shape is not calibrated for {device}. To calibrate it, run "
            f"`vllm-overlay calibrate --shape {','.join(map(str, astuple(shape)))}`",
            "Run `vllm-overlay calibrate MODEL` on that GPU.",
        )
    if window.deepgemm and (reason := why_not_deep_gemm(kernel.fused_experts)):
        if not window.captured:
            return f"DeepGEMM cannot run: {reason}"
        PATH.report("no DeepGEMM", reason, of=shape)
        return replace(window, deepgemm=range(0))
    if not (window.captured or window.deepgemm):
        return f"no table shows a gain on {device}"
    return window


def _is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
