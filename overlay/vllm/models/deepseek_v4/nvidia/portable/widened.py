# SPDX-License-Identifier: Apache-2.0
"""Attention for a long run of one request's tokens, on keys widened to BF16 once.

The Ampere kernel decodes a key anew for each token and each 16 heads, which takes
three to four times as long in a prefill.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.launch import Launch
from vllm.models.deepseek_v4.nvidia.portable.widened_kernels import (
    DIM,
    WIDENED_KEYS,
    portable_attend,
    portable_widen_keys,
)
from vllm.utils.math_utils import cdiv

_WIDEN_FIRST = Launch(portable_widen_keys, {"LAST": False})
_WIDEN_LAST = Launch(portable_widen_keys, {"LAST": True})


class Pages(NamedTuple):
    cache: torch.Tensor  # [blocks, keys in a page, 584], bytes
    table: torch.Tensor  # [pages]


@dataclass(frozen=True)
class Request:
    """Its tokens are the last of its context."""

    length: torch.Tensor  # [1], the context's tokens
    max_length: int  # The host's upper bound for that.
    positions: torch.Tensor  # [tokens]
    window_lengths: torch.Tensor  # [tokens]
    window: Pages
    compressed: Pages | None
    selected: torch.Tensor | None  # [tokens, top_k], with -1 for no key


@dataclass(frozen=True)
class WidenedAttention:
    heads: int
    window: int
    # Tokens to a compressed key. 1 if the layer has only its window.
    ratio: int
    # 0 if a token attends to all the compressed keys before it.
    top_k: int

    def __call__(
        self,
        request: Request,
        q: torch.Tensor,
        sink: torch.Tensor,
        scale: float,
        cos_sin: torch.Tensor,
        output: torch.Tensor,
    ) -> None:
        """Attend, and undo the output's RoPE."""
        keys = self.new_keys(q, request.max_length)
        recent = len(q) + self.window - 1
        _widen(_WIDEN_LAST, keys[:recent], request.window, request.length)
        if request.compressed and len(keys) > recent:
            _widen(_WIDEN_FIRST, keys[recent:], request.compressed, request.length)
        self._launch()(
            (len(q) * cdiv(self.heads, self._heads_together),),
            *(output, q, keys, request.selected, sink, cos_sin),
            *(request.length, request.window_lengths, request.positions),
            *(output.stride(0), q.stride(0), len(q), scale),
        )

    def new_keys(self, q: torch.Tensor, max_length: int) -> torch.Tensor:
        """Room for the tokens' windows, and then for the compressed keys."""
        compressed = max_length // self.ratio if self.ratio > 1 else 0
        return q.new_empty((len(q) + self.window - 1 + compressed, DIM.value))

    def compile(self) -> None:
        half, index, full = torch.bfloat16, torch.int32, torch.float32
        for launch in (_WIDEN_FIRST, _WIDEN_LAST):
            launch.compile(half, torch.uint8, index, index, 16, 0, 0)
        self._launch().compile(
            *(half, half, half, index if self.top_k else None, full, full),
            *(index, index, torch.int64, 16, 16, 0, 1.0),
        )

    @property
    def _heads_together(self) -> int:
        return 16 if self.heads % 32 else 32

    def _launch(self) -> Launch:
        # 64 heads and 64 keys a step are faster on Hopper, but exceed sm_86's 99 KiB.
        options = {
            "HEADS": self.heads,
            "TOGETHER": self._heads_together,
            "WINDOW": self.window,
            "RATIO": self.ratio,
            "TOP_K": self.top_k,
            "KEYS": 32,
            "num_stages": 2,
        }
        return Launch(portable_attend, options)


def _widen(
    launch: Launch, keys: torch.Tensor, pages: Pages, length: torch.Tensor
) -> None:
    launch(
        (cdiv(len(keys), WIDENED_KEYS.value),),
        *(keys, *pages, length),
        *(pages.cache.stride(0), pages.cache.shape[1], len(keys)),
    )
