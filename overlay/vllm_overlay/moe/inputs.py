# SPDX-License-Identifier: Apache-2.0
"""Seeded MoE weights and batches, shared by tests, checks and benchmarks."""

from dataclasses import dataclass

import torch

from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm_overlay.errors import OverlayError
from vllm_overlay.fp8 import random_weight

SHAPES = {
    "qwen3.5-tp4": MoEShape(256, 128, 2048, 8),
    "qwen3.5-tp1": MoEShape(256, 512, 2048, 8),
    "v4-flash-tp8": MoEShape(256, 256, 4096, 6),
    "v2-lite": MoEShape(64, 1408, 2048, 6),
    "qwen3-30b": MoEShape(128, 768, 2048, 8),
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


def named_shapes(names: list[str] | None) -> dict[str, MoEShape]:
    """The shapes that a user asked for, or all of them."""
    if unknown := set(names or ()) - set(SHAPES):
        raise OverlayError(
            f"no shape is named {', '.join(sorted(unknown))}. Choose from "
            f"{', '.join(SHAPES)}."
        )
    return {name: SHAPES[name] for name in names or SHAPES}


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
    shape, generator = weights.shape, torch.Generator().manual_seed(seed)
    if route == "random":
        scores = torch.rand(num_tokens, shape.experts, generator=generator)
        ids = scores.topk(shape.top_k).indices
    else:
        distinct = {"balanced": shape.experts, "hot": shape.top_k}[route]
        slots = torch.arange(num_tokens * shape.top_k).view(num_tokens, shape.top_k)
        ids = torch.randperm(shape.experts, generator=generator)[slots % distinct]
    logits = torch.randn(num_tokens, shape.top_k, generator=generator)
    hidden_states = torch.randn(num_tokens, shape.hidden, generator=generator)
    device = weights.w1.device
    return Batch(
        hidden_states.to(device, dtype),
        logits.softmax(-1).to(device),
        ids.to(device, torch.int32),
    )
