# SPDX-License-Identifier: Apache-2.0
"""Seeded MoE weights and batches, shared by tests, checks and benchmarks."""

from dataclasses import dataclass
from typing import Any

import torch

from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.fp8 import random_weight
from vllm_overlay.suites.moe_dispatch import sizes

SHAPES = {name: MoEShape(*each) for name, each in sizes.SHAPES.items()}
# The shipped tables cover these too, and `bench moe --shape` takes them.
MORE_SHAPES = {
    "v3-tp8": MoEShape(256, 256, 7168, 8),
    "v4-flash-tp4": MoEShape(256, 512, 4096, 6),
    "qwen3-235b-tp4": MoEShape(128, 384, 4096, 8),
}
# Tokens share as few experts as they can, share them by chance, or share them all.
ROUTES = ("balanced", "random", "hot")


@dataclass(frozen=True)
class Weights:
    shape: MoEShape
    w1: torch.Tensor
    w1_scale: torch.Tensor
    w2: torch.Tensor
    w2_scale: torch.Tensor


@dataclass(frozen=True)
class Batch:
    hidden_states: torch.Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor

    def head(self, num_tokens: int) -> "Batch":
        return Batch(*(tensor[:num_tokens] for tensor in vars(self).values()))


def named_shapes(names: list[str] | None) -> dict[str, MoEShape]:
    """The shapes that a user asked for, or the five in `SHAPES`."""
    known = SHAPES | MORE_SHAPES
    if unknown := set(names or ()) - set(known):
        raise OverlayError(
            f"no shape is named {', '.join(sorted(unknown))}. Choose from "
            f"{', '.join(known)}."
        )
    return {name: known[name] for name in names or SHAPES}


def make_weights(shape: MoEShape, device: str, seed: int = 0) -> Weights:
    generator = torch.Generator(device).manual_seed(seed)
    return Weights(
        shape, *random_weight(shape.w1, generator), *random_weight(shape.w2, generator)
    )


def make_batch(
    weights: Weights,
    num_tokens: int,
    route: str = "random",
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
) -> Batch:
    shape, device = weights.shape, weights.w1.device
    generator = torch.Generator(device).manual_seed(seed)
    drawn: dict[str, Any] = {"generator": generator, "device": device}
    if route == "random":
        scores = torch.rand(num_tokens, shape.experts, **drawn)
        ids = scores.topk(shape.top_k).indices
    else:
        distinct = {"balanced": shape.experts, "hot": shape.top_k}[route]
        slots = torch.arange(num_tokens * shape.top_k, device=device) % distinct
        ids = torch.randperm(shape.experts, **drawn)[slots].view(-1, shape.top_k)
    logits = torch.randn(num_tokens, shape.top_k, **drawn)
    hidden_states = torch.randn(num_tokens, shape.hidden, **drawn)
    return Batch(hidden_states.to(dtype), logits.softmax(-1), ids.int())
