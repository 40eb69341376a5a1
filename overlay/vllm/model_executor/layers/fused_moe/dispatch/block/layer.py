# SPDX-License-Identifier: Apache-2.0
"""What `MoERunner` calls: the block kernels, around the parts that vLLM keeps."""

from dataclasses import replace
from typing import TypeAlias

import torch

from vllm.model_executor.kernels.gemv.matrix import Unsupported, refuse_if
from vllm.model_executor.layers.fused_moe.dispatch.block.launch import (
    Call,
    run_block,
    source_for,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import Parts, Scoring
from vllm.model_executor.layers.fused_moe.dispatch.block.recognise import recognise
from vllm.model_executor.layers.fused_moe.dispatch.block.router import is_watched
from vllm.model_executor.layers.fused_moe.router.base_router import (
    get_moe_padding_mask,
)
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import (
    SharedExpertsOrder,
)
from vllm.overlay.fast_path import Checks, predicate
from vllm.overlay.paths.moe_dispatch import PATH

Output: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class MoEBlock:
    """Owns no memory: a CUDA graph points only at vLLM's weights and its own pool."""

    def __init__(self, runner: MoERunner, parts: Parts, sizes: range) -> None:
        self.runner, self.sizes = runner, sizes
        self.parts, self.kind = parts, parts.kind
        self._modules = list(runner.modules())
        self._addresses = self._current_addresses()

    def __call__(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        shared_input: torch.Tensor | None,
        token_ids: torch.Tensor | None,
    ) -> Output | None:
        """Return None if stock has to compute this call."""
        # Under tracing, the token count is symbolic and one graph would serve them all.
        if torch.compiler.is_compiling() or x.shape[0] not in self.sizes:
            return None
        if reason := self._why_not_call(x, logits, shared_input, token_ids):
            PATH.report("no fused block in a call", reason, of=self.kind)
            return None
        PATH.count("block")
        runner = self.runner
        stock_shared = None if self.kind.shared else runner.shared_experts
        overlaps = stock_shared is not None and stock_shared.maybe_forward_async(
            shared_input
        )
        call = replace(self.route(x, logits, token_ids), shared_x=shared_input)
        shared, routed = run_block(source_for(self.kind, len(x)), self.parts, call)
        if stock_shared is not None:
            stock_shared(shared_input, SharedExpertsOrder.NO_OVERLAP)
            if overlaps:
                stock_shared.wait()
            shared = stock_shared.output
        return routed if shared is None else (shared, routed)

    def route(
        self, x: torch.Tensor, logits: torch.Tensor, token_ids: torch.Tensor | None
    ) -> Call:
        """Run as much of vLLM's router as the kernels do not."""
        runner, router = self.runner, self.kind.router
        if not self.kind.gate and runner.gate is not None:
            logits, _ = runner.gate(x)
        if router.scoring == Scoring.GIVEN:
            weights, ids = runner.router.select_experts(
                x, logits, router.id, input_ids=token_ids
            )
            return Call(x, expert_ids=ids, expert_weights=weights.float())
        call = Call(x, is_padding=get_moe_padding_mask(len(x)), token_ids=token_ids)
        if self.kind.gate:
            return call
        return replace(call, logits=logits.to(router.logit).contiguous())

    @predicate
    def _why_not_call(
        self,
        x: torch.Tensor,
        logits: torch.Tensor,
        shared_input: torch.Tensor | None,
        token_ids: torch.Tensor | None,
    ) -> Checks:
        kind, router = self.kind, self.kind.router
        yield not self._follow_reload(), "a reload changed the weights' layout"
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
        yield is_watched(self.runner.router), "the routes are recorded"
        yield (
            self.runner.gate is None
            and (logits.shape, logits.dtype)
            != ((len(x), router.experts), router.logit),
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

    def _current_addresses(self) -> list[int]:
        parameters = (each for m in self._modules for each in m._parameters.values())
        return [each.data_ptr() for each in parameters if each is not None]

    def _follow_reload(self) -> bool:
        """vLLM reloads in place. A trainer that runs eagerly may replace tensors."""
        if (addresses := self._current_addresses()) != self._addresses:
            try:
                parts, _ = recognise(self.runner)
                refuse_if(parts.kind != self.kind, "")
            except Unsupported:
                return False
            self.parts, self._addresses = parts, addresses
        return True
