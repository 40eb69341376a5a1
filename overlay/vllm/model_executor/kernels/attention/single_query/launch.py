# SPDX-License-Identifier: Apache-2.0
"""The kernels for one shape of heads, and the calls that they take."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm.model_executor.kernels import gemv
from vllm.model_executor.kernels.gemv.layouts import CPP_TYPES
from vllm.model_executor.kernels.hopper import HEADERS, nvrtc
from vllm.overlay.paths.decode_attention import PATH

if TYPE_CHECKING:
    from vllm.v1.attention.backends.flash_attn import (
        FlashAttentionImpl,
        FlashAttentionMetadata,
    )

DIRECTORIES = (HEADERS, Path(gemv.__file__).parent, Path(__file__).parent)
# By the size of a head: a block's warps, and the threads that limit its registers.
# The registers that it leaves let the next kernel start beside it.
SIZES = {64: (16, 640), 128: (12, 512), 256: (8, 256)}
MOST_GROUP = 8
_MOST_TOKENS, _TILE = 8, 16
# With fewer, one long request among short ones would leave too many SMs idle.
_BLOCKS_A_TOKEN = 4
_NO_WINDOW = 1 << 30


@dataclass(frozen=True)
class Kernels:
    dtype: torch.dtype
    heads: int
    kv_heads: int
    size: int
    sinks: torch.dtype | None
    sms: int

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.size} on {self.kv_heads} KV heads"

    @property
    def blocks(self) -> int:
        """For each KV head."""
        return self.sms // self.kv_heads

    @functools.cached_property
    def most_tokens(self) -> int:
        return min(self.blocks // _BLOCKS_A_TOKEN, _MOST_TOKENS)

    def source(self) -> str:
        warps, bound = SIZES[self.size]
        return f"""
#include <ptx.cuh>
#include <layouts.cuh>
using T = {CPP_TYPES[self.dtype]};
using Sink = {CPP_TYPES[self.sinks or self.dtype]};
constexpr int kSize = {self.size}, kGroup = {self.heads // self.kv_heads};
constexpr int kBlocks = {self.blocks}, kWarps = {warps}, kBoundThreads = {bound};
#include <kernels.cuh>
"""

    def write(
        self,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
    ) -> bool:
        """False leaves the call to stock."""
        if not (
            0 < slots.shape[0] <= self.most_tokens
            and self._is_cache(cache)
            and all(self._has_heads(each, self.kv_heads) for each in (key, value))
            and (slots.dtype, slots.stride()) == (torch.int64, (1,))
        ):
            return False
        words = (
            *_describe(cache),
            *(key.data_ptr(), value.data_ptr(), key.stride(0), value.stride(0)),
            slots.data_ptr(),
        )
        grid, threads = (len(slots), self.kv_heads), max(self.size // 4, 32)
        launch = compiled(self).launch
        launch("decode_attention_write", grid, threads, np.array(words, np.uint64))
        return True

    def attend(
        self,
        layer: "FlashAttentionImpl",
        query: torch.Tensor,
        cache: torch.Tensor,
        batch: "FlashAttentionMetadata",
        output: torch.Tensor,
    ) -> bool:
        """False leaves the call to stock. A graph may replay it on any lengths."""
        tokens = batch.num_actual_tokens
        if not (
            batch.max_query_len == 1
            and 0 < tokens <= self.most_tokens
            and self._is_plain(batch)
            and self._suits(layer)
            and self._is_cache(cache)
            and all(self._has_heads(each, self.heads) for each in (query, output))
        ):
            return False
        rows = self.kv_heads * self.blocks * MOST_GROUP
        # Allocated on each call, so that a CUDA graph's pool owns it.
        results = query.new_empty(rows * (self.size + 2), dtype=torch.float32)
        starts, pages = batch.query_start_loc, batch.block_table
        words = (
            *_describe(cache),
            *(query.data_ptr(), output.data_ptr(), starts.data_ptr() + 4),
            *(batch.seq_lens.data_ptr(), pages.data_ptr()),
            *(query.stride(0), output.stride(0), pages.stride(0)),
            *(tokens, len(starts) - 1, layer.sliding_window[0] + 1 or _NO_WINDOW),
            int(np.float64(layer.scale).view(np.uint64)),
            0 if layer.sinks is None else layer.sinks.data_ptr(),
            *(results.data_ptr(), results.data_ptr() + 4 * rows * self.size),
        )
        launch, packed = compiled(self).launch, np.array(words, np.uint64)
        grid, threads = (self.blocks, self.kv_heads), 32 * SIZES[self.size][0]
        # The step's metadata is older than any of the model's kernels.
        early = starts, batch.seq_lens, pages, layer.sinks
        launch("decode_attention_attend", grid, threads, packed, early=early)
        grid, threads = (self.heads, tokens), 2 * self.size
        launch("decode_attention_combine", grid, threads, packed, early=early)
        PATH.count("attend")
        return True

    def _suits(self, layer: "FlashAttentionImpl") -> bool:
        """Stock reads these settings in each call, so they may have changed."""
        sinks = None if layer.sinks is None else layer.sinks.dtype
        return (
            sinks == self.sinks
            and layer.alibi_slopes is None
            and not layer.logits_soft_cap
        )

    @staticmethod
    def _is_plain(batch: "FlashAttentionMetadata") -> bool:
        integers = batch.query_start_loc, batch.seq_lens, batch.block_table
        return (
            batch.causal is True
            and batch.mm_prefix_query_range_tensor is None
            and batch.rswa_prefix_lens is None
            and 1 < len(batch.query_start_loc) <= 32  # A lane has one request.
            and all(n.dtype == torch.int32 and n.stride(-1) == 1 for n in integers)
        )

    def _is_cache(self, cache: torch.Tensor) -> bool:
        return (
            cache.ndim == 4
            and cache.shape[1::2] == (self.kv_heads, 2 * self.size)
            and cache.shape[2] % _TILE == 0
            and self._is_aligned(cache)
        )

    def _has_heads(self, tensor: torch.Tensor, heads: int) -> bool:
        return (
            tensor.shape[1:] == (heads, self.size)
            and (heads == 1 or tensor.stride(1) == self.size)
            and self._is_aligned(tensor)
        )

    def _is_aligned(self, tensor: torch.Tensor) -> bool:
        *outer, inner = tensor.stride()
        return (
            (tensor.dtype, inner) == (self.dtype, 1)
            and tensor.data_ptr() % 16 == 0
            and not any(stride % 8 for stride in outer)
        )


@functools.cache
def compiled(kernels: Kernels) -> nvrtc.Program:
    return nvrtc.Program(kernels.source(), DIRECTORIES)


def _describe(cache: torch.Tensor) -> tuple[int, ...]:
    """`struct Cache`."""
    return cache.data_ptr(), *cache.stride()[:3], cache.shape[2]
