# SPDX-License-Identifier: Apache-2.0
"""Seeded inputs for a loaded layer, and calls of it with and without its block."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.dispatch.block.layer import MoEBlock, Output
from vllm.overlay.paths.moe_dispatch import PATH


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

    def __getitem__(self, rows: slice) -> "Trial":
        tensors = self.x, self.logits, self.token_ids, self.shared_x
        return Trial(self.block, *(each[rows] for each in tensors))

    def stock_routes(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and the experts that vLLM's router gives each token."""
        runner = self.block.runner
        logits = self.logits if runner.gate is None else runner.gate(self.x)[0]
        weights, ids = runner.router.select_experts(
            self.x, logits, torch.int32, input_ids=self.token_ids
        )
        return weights, ids

    def fused(self) -> Output:
        return self._call(self.block)

    def unfused(self) -> Output:
        """As the layer runs with no block: on stock's kernels, or on the GEMV."""
        return self._call(None)

    def _call(self, block: MoEBlock | None) -> Output:
        runner = self.block.runner
        before, runner.block = runner.block, block
        shared = None if runner.shared_experts is None else self.shared_x
        try:
            output: Output = runner._forward_impl(
                self.x, self.logits, shared, self.token_ids
            )
            return output
        finally:
            runner.block = before
            if (
                runner.shared_experts is not None
            ):  # A call that failed leaves one there.
                runner.shared_experts._output = [None, None]


@contextmanager
def trying(config: VllmConfig) -> Iterator[None]:
    """What a layer needs outside a model's forward. These calls are not counted."""
    calls = PATH.calls.copy()
    try:
        with (
            torch.inference_mode(),
            set_current_vllm_config(config),
            set_forward_context(None, config),
        ):
            yield
    finally:
        PATH.calls.clear()
        PATH.calls.update(calls)
