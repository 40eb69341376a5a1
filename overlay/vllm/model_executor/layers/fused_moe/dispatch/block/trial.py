# SPDX-License-Identifier: Apache-2.0
"""Seeded inputs for a loaded layer, and calls of it with and without its block."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from vllm.model_executor.kernels.gemv.norm import RmsNorm
from vllm.model_executor.layers.fused_moe.dispatch.block.launch import (
    Call,
    run_block,
    source_for,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.layer import MoEBlock, Output
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import Scoring
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import (
    FusedTopKRouter,
)
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner


@dataclass(frozen=True)
class Trial:
    block: MoEBlock
    x: torch.Tensor
    logits: torch.Tensor
    token_ids: torch.Tensor
    shared_x: torch.Tensor

    @classmethod
    def make(cls, block: MoEBlock, tokens: int, seed: int, gain: float = 1) -> "Trial":
        kind, table = block.kind, block.parts.router.hash_table
        device = block.parts.routed.up.tensors.values.device
        random = torch.Generator().manual_seed(seed)
        x = gain * torch.randn(tokens, kind.hidden, generator=random)
        logits = torch.randn(tokens, kind.router.experts, generator=random)
        ids = torch.randint(
            1 if table is None else len(table), (tokens,), generator=random
        )
        x, logits = x.to(device, kind.dtype), logits.to(device, kind.router.logit)
        return cls(block, x, logits, ids.to(device, torch.int32), x.clone())

    @classmethod
    def audible(cls, block: MoEBlock, tokens: int) -> "Trial":
        """Trainers start from dummy weights, whose products stock rounds to zero."""
        x = cls.make(block, 1, seed=0).x.float()
        size = block.parts.routed.up.apply(x).std().nan_to_num(1)
        most = 2**13 if block.kind.dtype == torch.float16 else 2**20
        return cls.make(block, tokens, seed=0, gain=float((1 / size).clamp(1, most)))

    def __getitem__(self, rows: slice) -> "Trial":
        tensors = self.x, self.logits, self.token_ids, self.shared_x
        return Trial(self.block, *(each[rows] for each in tensors))

    def stock_routes(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and the experts that vLLM's router gives each token."""
        runner = self._runner()
        logits = self.logits if runner.gate is None else runner.gate(self.x)[0]
        weights, ids = runner.router.select_experts(
            self.x, logits, torch.int32, input_ids=self.token_ids
        )
        return weights, ids

    def call(self, is_fused: bool, choice: int | None = None) -> Callable[[], Output]:
        """With no block, the layer runs on stock's kernels or on the GEMV."""
        runner = self._runner()
        if is_fused:
            runner.block = partial(self.block, runner=runner, choice=choice)
        return partial(self._call, runner)

    def fused(self, choice: int | None = None) -> torch.Tensor:
        return _stacked(self.call(True, choice)())

    def unfused(self) -> torch.Tensor:
        return _stacked(self.call(False)())

    def after_norm(self, is_prologue: bool, choice: int = 0) -> torch.Tensor:
        """A random norm's two outputs, and the block's for the first of them."""
        block, norm = self.block, RmsNorm.random(self.x)
        if not is_prologue:
            for output, exact in zip(
                (norm.normed, norm.summed), norm.exact(), strict=True
            ):
                output.copy_(exact)
        x = norm.normed
        call = Call(x, x, token_ids=self.token_ids, norm=norm if is_prologue else None)
        source = source_for(block.kind, len(x), block.device, choice)
        outputs = run_block(source, block.parts, call)
        return torch.stack([x, norm.summed, *(n for n in outputs if n is not None)])

    def _runner(self) -> MoERunner:
        """A copy with no block, and only the parts that the block stands in for.

        Nothing says which inputs the others take. ZAYA1's router, for one, reads the
        experts' numbers from its logits.
        """
        kind, runner = self.block.kind, copy.copy(self.block.runner)
        runner._modules, runner.block = runner._modules.copy(), None
        if not kind.gate:
            runner.gate = None
        if not kind.shared:
            runner._shared_experts = None
        if kind.router.scoring == Scoring.GIVEN:
            runner.router = FusedTopKRouter(kind.router.top_k, kind.router.experts)
        return runner

    def _call(self, runner: MoERunner) -> Output:
        shared = None if runner.shared_experts is None else self.shared_x
        try:
            output: Output = runner._forward_impl(
                self.x, self.logits, shared, self.token_ids
            )
            return output
        finally:
            # A call that failed leaves one there.
            if runner.shared_experts is not None:
                runner.shared_experts._output[:] = None, None


def _stacked(output: Output) -> torch.Tensor:
    """As `reference` gives it."""
    return torch.stack(output) if isinstance(output, tuple) else output[None]
