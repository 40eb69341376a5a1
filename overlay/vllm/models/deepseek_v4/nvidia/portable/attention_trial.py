# SPDX-License-Identifier: Apache-2.0
"""Random keys in V4's cache records, and attention over them in FP32."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from vllm.models.deepseek_v4.nvidia.portable import attention
from vllm.models.deepseek_v4.nvidia.portable.widened import (
    Pages,
    Request,
    WidenedAttention,
)
from vllm.utils.math_utils import cdiv

_SCALE = 0.05
Rows = list[torch.Tensor]


class AttentionTrial:
    """The last `tokens` tokens of a context of `length`. It draws from torch's seed."""

    def __init__(
        self,
        layer: WidenedAttention,
        length: int,
        tokens: int,
        block_stride: int | None = None,
        filler: int = 0,
    ) -> None:
        """`filler` is every byte that is no key's. 0xFF makes those NaN."""
        self.layer, ratio = layer, layer.ratio
        self.q = torch.randn(tokens, layer.heads, 512).bfloat16()
        self.sink = 3 * torch.randn(layer.heads)
        self.angles = 7 * torch.rand(length, 32)
        self.cos_sin = torch.cat([self.angles.cos(), self.angles.sin()], 1)
        self.recent, window = _paged(length, 64, filler, block_stride)
        self.older, compressed = _paged(length // ratio, 256 // ratio, filler)
        ends = range(length - tokens + 1, length + 1)
        self.windows = [torch.arange(max(0, end - layer.window), end) for end in ends]
        self.chosen = [
            torch.randperm(end // ratio * (ratio > 1))[: layer.top_k or None]
            for end in ends
        ]
        self.request = Request(
            torch.tensor([length], dtype=torch.int32),
            length,
            torch.tensor(ends) - 1,
            _counts(self.windows),
            window,
            compressed if ratio > 1 else None,
            _padded(self.chosen, layer.top_k) if layer.top_k else None,
        )

    def widened(self, **changes: Any) -> torch.Tensor:
        """By the kernel for long prefills, with these changes to the request."""
        output = torch.full_like(self.q, torch.nan)
        request = replace(self.request, **changes)
        self.layer(request, self.q, self.sink, _SCALE, self.cos_sin, output)
        return output

    def sparse(self) -> torch.Tensor:
        """By vLLM's Ampere kernel."""

        def keys(pages: Pages | None, rows: Rows) -> tuple[torch.Tensor | None, ...]:
            if pages is None:
                return None, None, None
            size = pages.cache.shape[1]
            slots = [pages.table[row // size] * size + row % size for row in rows]
            return pages.cache, _padded(slots, self.layer.window), _counts(rows)

        output, request = torch.full_like(self.q, torch.nan), self.request
        attention.sparse_mla(
            self.q,
            *keys(request.window, self.windows),
            *keys(request.compressed, self.chosen),
            *(self.sink, _SCALE, request.positions, self.cos_sin, output),
            v4_records=True,
        )
        return output

    def exact(self) -> torch.Tensor:
        rows = []
        for q, window, chosen in zip(self.q, self.windows, self.chosen, strict=True):
            keys = torch.cat([self.recent[window], self.older[chosen]])
            logits = torch.cat([_SCALE * q.float() @ keys.T, self.sink[:, None]], 1)
            rows.append(logits.softmax(1)[:, :-1] @ keys)
        return rotated(torch.stack(rows), -self.angles[self.request.positions, None])


def rotated(rows: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    """RoPE on the last 32 pairs of each row."""
    even, odd, cos, sin = (
        rows[..., -64::2],
        rows[..., -63::2],
        angles.cos(),
        angles.sin(),
    )
    pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return torch.cat([rows[..., :-64], pairs.flatten(-2)], -1)


def _paged(
    count: int, page_keys: int, filler: int, block_stride: int | None = None
) -> tuple[torch.Tensor, Pages]:
    """Random keys, and pages that hold them."""
    blocks, size = cdiv(count + 1, page_keys) + 1, page_keys * 584
    codes = (40 * torch.randn(count, 7, 64)).to(torch.float8_e4m3fn)
    exponents = torch.randint(-7, -4, (count, 8))
    rope = torch.randn(count, 64).bfloat16()
    values = (codes.float() * 2.0 ** exponents[:, :7, None]).flatten(1)
    # Layers share blocks, so a page is only part of one.
    stride = block_stride or 2 * 576 * page_keys
    memory = torch.empty(blocks, stride, dtype=torch.uint8)[:, :size].fill_(filler)
    table, keys = torch.randperm(blocks), torch.arange(count)
    where = table[keys // page_keys], keys % page_keys
    records, scales = memory.split(576 * page_keys, 1)
    fields = (codes.view(torch.uint8).flatten(1), rope.view(torch.uint8))
    records.unflatten(1, (page_keys, 576))[where] = torch.cat(fields, 1)
    scales.unflatten(1, (page_keys, 8))[where] = (exponents + 127).byte()
    pages = Pages(memory.unflatten(1, (page_keys, 584)), table.int())
    return torch.cat([values, rope.float()], 1), pages


def _counts(rows: Rows) -> torch.Tensor:
    return rows[0].new_tensor([len(row) for row in rows], dtype=torch.int32)


def _padded(rows: Rows, width: int) -> torch.Tensor:
    rows = [rows[0].new_zeros(width), *rows]
    return pad_sequence(rows, batch_first=True, padding_value=-1)[1:].int()
