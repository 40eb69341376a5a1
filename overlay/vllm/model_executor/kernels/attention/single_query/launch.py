# SPDX-License-Identifier: Apache-2.0
"""The kernels for one shape of heads, and the calls that they take."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm.overlay.paths.decode_attention import PATH

if TYPE_CHECKING:
    from vllm.v1.attention.backends.flash_attn import (
        FlashAttentionImpl,
        FlashAttentionMetadata,
    )

# By the size of a head: a block's warps, and the threads that limit its registers.
# The registers that it leaves let the next kernel start beside it.
SIZES = {64: (16, 640), 128: (12, 512), 256: (8, 256)}
MOST_GROUP = 8
_MOST_TOKENS, _TILE = 8, 16
# With fewer, one long request among short ones would leave too many SMs idle.
_BLOCKS_A_TOKEN = 4
_NO_WINDOW = 1 << 30


@dataclass(frozen=True)
class SingleQuery(Kernels):
    file, headers = Path(__file__).with_name("kernels.cuh"), ("layouts",)
    structs = "Arguments", "WriteArguments"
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

    def constants(self) -> dict[str, object]:
        warps, bound = SIZES[self.size]
        return {
            **{"T": self.dtype, "Sink": self.sinks or self.dtype},
            **{"kSize": self.size, "kGroup": self.heads // self.kv_heads},
            **{"kBlocks": self.blocks, "kWarps": warps, "kBoundThreads": bound},
        }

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
        arguments = self.pack(
            "WriteArguments",
            cache=_describe(cache),
            keys=key,
            values=value,
            key_stride=key.stride(0),
            value_stride=value.stride(0),
            slots=slots,
        )
        grid, threads = (len(slots), self.kv_heads), max(self.size // 4, 32)
        self.program().launch("decode_attention_write", grid, threads, arguments)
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
        arguments = self.pack(
            cache=_describe(cache),
            queries=query,
            output=output,
            query_ends=starts.data_ptr() + starts.itemsize,
            lengths=batch.seq_lens,
            pages=pages,
            query_stride=query.stride(0),
            output_stride=output.stride(0),
            pages_stride=pages.stride(0),
            tokens=tokens,
            requests=len(starts) - 1,
            window=layer.sliding_window[0] + 1 or _NO_WINDOW,
            scale=layer.scale,
            sinks=layer.sinks,
            sums=results,
            norms=results.data_ptr() + rows * self.size * results.itemsize,
        )
        launch = self.program().launch
        grid, threads = (self.blocks, self.kv_heads), 32 * SIZES[self.size][0]
        # The step's metadata is older than any of the model's kernels.
        early = starts, batch.seq_lens, pages, layer.sinks
        launch("decode_attention_attend", grid, threads, arguments, early=early)
        grid, threads = (self.heads, tokens), 2 * self.size
        launch("decode_attention_combine", grid, threads, arguments, early=early)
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


def _describe(cache: torch.Tensor) -> dict[str, object]:
    names = "page_stride", "head_stride", "slot_stride"
    strides = zip(names, cache.stride(), strict=False)
    return dict(strides, data=cache, page_size=cache.shape[2])
