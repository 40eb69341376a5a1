# SPDX-License-Identifier: Apache-2.0
"""What `MoERunner` calls: the block kernels, around the parts that vLLM keeps."""

from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch

from vllm.model_executor.kernels.gemv.matrix import Stored
from vllm.model_executor.layers.fused_moe.dispatch.block.experts import routed_mlp
from vllm.model_executor.layers.fused_moe.dispatch.block.launch import (
    Call,
    run_block,
    source_for,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import (
    EVERY_SIZE,
    Parts,
    Scoring,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.recognise import (
    bypassed,
    recognise,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.shared import projections
from vllm.model_executor.layers.fused_moe.dispatch.block.tiling import (
    CAPACITIES,
    capacity_for,
)
from vllm.model_executor.layers.fused_moe.router.base_router import (
    get_moe_padding_mask,
)
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import (
    SharedExpertsOrder,
)
from vllm.overlay.device import Device
from vllm.overlay.paths.moe_dispatch import PATH
from vllm.overlay.reasons import Checks, Unsupported, predicate, unless
from vllm.overlay.watch import Verdict

Output: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
_OTHER_ROUTES = "vLLM's router gives logits or routes of another shape or dtype"


class MoEBlock:
    """Owns no memory: a CUDA graph points only at vLLM's weights and its own pool."""

    def __init__(self, runner: MoERunner, parts: Parts, device: Device) -> None:
        self.runner, self.device, self.sizes = runner, device, EVERY_SIZE
        self.parts, self.kind = parts, parts.kind
        # The tuner's choice of a tiling, by the kernels' capacity.
        self.choices = dict.fromkeys(CAPACITIES, 0)
        self._verdict = Verdict(partial(bypassed, runner), self._recognise_anew)

    def __call__(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        shared_input: torch.Tensor | None,
        token_ids: torch.Tensor | None,
        runner: MoERunner | None = None,
        choice: int | None = None,
    ) -> Output | None:
        """Return None if stock has to compute this call. A trial gives the last two."""
        # Under tracing, the token count is symbolic and one graph would serve them all.
        if torch.compiler.is_compiling() or x.shape[0] not in self.sizes:
            return None
        runner = self.runner if runner is None else runner
        if reason := self._why_not_call(runner, x, logits, shared_input, token_ids):
            PATH.report("no fused block in a call", reason, of=self.kind)
            return None
        if (call := self._route(runner, x, logits, token_ids)) is None:
            # For good, or vLLM's router would run twice in each call.
            self.sizes = range(0)
            PATH.report("no fused block", _OTHER_ROUTES, of=self.kind)
            return None
        PATH.count("block")
        stock_shared = None if self.kind.shared else runner.shared_experts
        overlaps = stock_shared is not None and stock_shared.maybe_forward_async(
            shared_input
        )
        call = replace(call, shared_x=shared_input)
        choice = self.choices[capacity_for(len(x))] if choice is None else choice
        source = source_for(self.kind, len(x), self.device, choice)
        shared, routed = run_block(source, self.parts, call)
        if stock_shared is not None:
            stock_shared(shared_input, SharedExpertsOrder.NO_OVERLAP)
            if overlaps:
                stock_shared.wait()
            shared = stock_shared.output
        return routed if shared is None else (shared, routed)

    def layout(self) -> list[Stored] | None:
        """How vLLM stores the experts now. A CUDA graph holds the kernels for that."""
        layer, dtype = self.runner.routed_experts, self.kind.dtype
        try:
            routed = routed_mlp(layer, layer.quant_method.moe_kernel.fused_experts)
            matrices = [routed.up, routed.down]
            if self.kind.shared:
                matrices += projections(self.runner.shared_experts._layer, dtype)
        # Whatever it is, a reload has to end as it does on stock.
        except Exception:
            return None
        return [each.stored for each in matrices]

    def _route(
        self,
        runner: MoERunner,
        x: torch.Tensor,
        logits: torch.Tensor,
        token_ids: torch.Tensor | None,
    ) -> Call | None:
        """Run as much of vLLM's router as the kernels do not."""
        router = self.kind.router
        if not self.kind.gate and runner.gate is not None:
            logits, _ = runner.gate(x)
        if router.scoring == Scoring.GIVEN:
            weights, ids = runner.router.select_experts(
                x, logits, router.id, input_ids=token_ids
            )
            if not weights.shape == ids.shape == (len(x), router.top_k):
                return None
            return Call(x, expert_ids=ids.to(router.id), expert_weights=weights.float())
        call = Call(x, is_padding=get_moe_padding_mask(len(x)), token_ids=token_ids)
        if self.kind.gate:
            return call
        if not self._reads(logits, len(x)):
            return None
        if logits.dtype != router.logit:
            logits = logits.float()
        return replace(call, logits=logits.contiguous())

    def _reads(self, logits: torch.Tensor, tokens: int) -> bool:
        """A model need not tell vLLM the type of the logits that it computes."""
        router = self.kind.router
        # From 16-bit logits, vLLM rounds the scores of some groups.
        may_widen = router.scoring != Scoring.SIGMOID_BY_TANH
        return logits.shape == (tokens, router.experts) and (
            logits.dtype in (router.logit, torch.float32)
            or (may_widen and logits.dtype == self.kind.dtype)
        )

    @predicate
    def _why_not_call(
        self,
        runner: MoERunner,
        x: torch.Tensor,
        logits: torch.Tensor,
        shared_input: torch.Tensor | None,
        token_ids: torch.Tensor | None,
    ) -> Checks:
        kind, router = self.kind, self.kind.router
        yield unless(self._verdict.reason())
        yield (
            any(
                each is None
                or (each.shape, each.dtype) != ((len(x), kind.hidden), kind.dtype)
                or not each.is_contiguous()
                or each.data_ptr() % 16
                for each in ((x, shared_input) if kind.shared else (x,))
            ),
            "the input is not a dense [M, K] tensor of the layer's dtype",
        )
        if router.scoring == Scoring.GIVEN:
            return
        yield (
            not kind.gate and runner.gate is None and not self._reads(logits, len(x)),
            "the logits have another shape or dtype",
        )
        yield (
            router.is_hashed
            and (
                token_ids is None
                or token_ids.shape != (len(x),)
                or token_ids.dtype not in (torch.int32, torch.int64)
                or not token_ids.is_contiguous()
            ),
            "the token ids are not a dense integer tensor",
        )

    def _recognise_anew(self) -> str | None:
        """After a reload, a new hook or any other change to the layer."""
        try:
            parts, left = recognise(self.runner)
        except Unsupported as refusal:
            return refusal.reason
        if parts.kind != self.kind:
            return next(iter(left.values()), "the weights' layout or a setting changed")
        self.parts = parts
        return None
