# SPDX-License-Identifier: Apache-2.0
"""The decode rows of one indexer call, in the form that every route takes."""

from dataclasses import dataclass, replace

import torch

from vllm.utils.math_utils import cdiv, round_up

# DeepSeek-V4's heads. The decode routes take any of HEAD_COUNTS.
HEADS, HEAD_DIM = 64, 128
HEAD_COUNTS = (32, 64)
# A page holds the E4M3 values of its keys, and then an FP32 scale for each.
PAGE_KEYS = 64
# DeepSeek-V4.1 keeps half a page in a block. Only the CUDA kernels read that.
BLOCK_KEYS = (32, PAGE_KEYS)
KEY_BYTES = HEAD_DIM + 4
# Scoring also gives the maximum of each run of this many keys.
TILE_KEYS = 16


@dataclass(frozen=True)
class Size:
    requests: int
    # The rows of one request, which share its pages.
    rows: int
    # No row has more keys than this, now or when a graph replays the call.
    keys: int
    top_k: int
    heads: int = HEADS
    block_keys: int = PAGE_KEYS

    @property
    def width(self) -> int:
        """How many scores a row has room for."""
        return int(round_up(max(self.keys, 1), 256))

    @property
    def pages(self) -> int:
        return max(1, int(cdiv(self.keys, PAGE_KEYS)))


@dataclass(frozen=True)
class Batch:
    size: Size
    queries: torch.Tensor  # [requests * rows, heads, HEAD_DIM], E4M3
    weights: torch.Tensor  # [requests * rows, heads]
    lengths: torch.Tensor  # [requests * rows], in keys; 0 or less for padding
    table: torch.Tensor  # [requests, blocks]
    cache: torch.Tensor  # [blocks, block_keys, KEY_BYTES], bytes

    def part(self, first: int, count: int) -> "Batch":
        """At most `count` requests, from `first` on."""
        if count >= self.size.requests and not first:
            return self
        table = self.table[first : first + count]
        rows = slice(first * self.size.rows, (first + count) * self.size.rows)
        return Batch(
            replace(self.size, requests=len(table)),
            self.queries[rows],
            self.weights[rows],
            self.lengths[rows],
            table,
            self.cache,
        )
