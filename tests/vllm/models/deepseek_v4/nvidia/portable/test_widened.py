# SPDX-License-Identifier: Apache-2.0
"""Attention on widened keys, against FP32 and against the Ampere kernel."""

from dataclasses import replace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from vllm.models.deepseek_v4.nvidia.portable import attention
from vllm.models.deepseek_v4.nvidia.portable.widened import (
    Pages,
    Request,
    WidenedAttention,
)
from vllm.utils.math_utils import cdiv

WINDOW, SCALE = 128, 0.05
# BF16 rounds the softmax's shares, and the output.
TOLERANCE = 5e-3


def paged(count, page_keys, block_stride=None):
    """Random keys, and pages that hold them. All other bytes are NaN."""
    blocks, size = cdiv(count + 1, page_keys) + 1, page_keys * 584
    codes = (40 * torch.randn(count, 7, 64)).to(torch.float8_e4m3fn)
    exponents = torch.randint(-7, -4, (count, 8))
    rope = torch.randn(count, 64).bfloat16()
    values = (codes.float() * 2.0 ** exponents[:, :7, None]).flatten(1)
    # Layers share blocks, so a page is only part of one.
    stride = block_stride or 2 * 576 * page_keys
    memory = torch.empty(blocks, stride, dtype=torch.uint8)[:, :size].fill_(0xFF)
    table, keys = torch.randperm(blocks), torch.arange(count)
    where = table[keys // page_keys], keys % page_keys
    records, scales = memory.split(576 * page_keys, 1)
    fields = (codes.view(torch.uint8).flatten(1), rope.view(torch.uint8))
    records.unflatten(1, (page_keys, 576))[where] = torch.cat(fields, 1)
    scales.unflatten(1, (page_keys, 8))[where] = (exponents + 127).byte()
    pages = Pages(memory.unflatten(1, (page_keys, 584)), table.int())
    return torch.cat([values, rope.float()], 1), pages


class Case:
    """The last `tokens` tokens of a context of `length`."""

    def __init__(self, device, heads, ratio, length, tokens, block_stride=None):
        torch.manual_seed(0)
        self.layer = WidenedAttention(heads, WINDOW, ratio, 48 if ratio == 4 else 0)
        with torch.device(device):
            self.q = torch.randn(tokens, heads, 512).bfloat16()
            self.sink, self.angles = 3 * torch.randn(heads), 7 * torch.rand(length, 32)
            self.cos_sin = torch.cat([self.angles.cos(), self.angles.sin()], 1)
            self.recent, window = paged(length, 64, block_stride)
            self.older, compressed = paged(length // ratio, 256 // ratio)
            ends = range(length - tokens + 1, length + 1)
            self.windows = [torch.arange(max(0, end - WINDOW), end) for end in ends]
            self.chosen = [
                torch.randperm(end // ratio * (ratio > 1))[: self.layer.top_k or None]
                for end in ends
            ]
            self.request = Request(
                torch.tensor([length], dtype=torch.int32),
                length,
                torch.tensor(ends) - 1,
                counts(self.windows),
                window,
                compressed if ratio > 1 else None,
                padded(self.chosen, self.layer.top_k) if self.layer.top_k else None,
            )

    def output(self, **changes):
        output = torch.full_like(self.q, torch.nan)
        request = replace(self.request, **changes)
        self.layer(request, self.q, self.sink, SCALE, self.cos_sin, output)
        return output

    def expected(self):
        rows = []
        for q, window, chosen in zip(self.q, self.windows, self.chosen, strict=True):
            keys = torch.cat([self.recent[window], self.older[chosen]])
            logits = torch.cat([SCALE * q.float() @ keys.T, self.sink[:, None]], 1)
            rows.append(logits.softmax(1)[:, :-1] @ keys)
        output = torch.stack(rows)
        pairs = torch.view_as_complex(output[..., -64:].unflatten(2, (32, 2)))
        pairs *= (-1j * self.angles[self.request.positions, None]).exp()
        return output


def counts(rows):
    return rows[0].new_tensor([len(row) for row in rows], dtype=torch.int32)


def padded(rows, width):
    rows = [rows[0].new_zeros(width), *rows]
    return pad_sequence(rows, batch_first=True, padding_value=-1)[1:].int()


def error(output, expected):
    """Of the worst token."""
    difference = (output.float() - expected.float()).norm(dim=(1, 2))
    return (difference / expected.float().norm(dim=(1, 2))).max()


@pytest.mark.parametrize(
    ("heads", "ratio", "length", "tokens"),
    [
        (8, 1, 130, 4),  # The window fills.
        (16, 4, 3, 3),  # No compressed key yet.
        (24, 4, 198, 9),  # From fewer keys than are selected to more.
        (64, 4, 1030, 2),
        (32, 128, 4225, 3),  # A new key starts a step of the loop.
    ],
)
def test_it_matches_fp32(device, heads, ratio, length, tokens):
    case = Case(device, heads, ratio, length, tokens)
    assert error(case.output(), case.expected()) < TOLERANCE


def test_the_hosts_length_may_be_too_long(device):
    case = Case(device, 16, 4, 300, 2)
    assert torch.equal(case.output(max_length=310), case.output())


def test_other_keys_fail_the_comparison(device):
    case = Case(device, 16, 4, 300, 2)
    others = case.request.selected.flip(0)
    assert error(case.output(selected=others), case.expected()) > 10 * TOLERANCE


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(device):
    case = Case(device, 16, 1, 192, 192, block_stride=9 << 27)
    assert error(case.output(), case.expected()) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "ratio"), [(64, 4), (8, 128)])
def test_it_matches_the_ampere_kernel(device, heads, ratio):
    case = Case(device, heads, ratio, 3000, 300)

    def keys(pages, rows):
        size = pages.cache.shape[1]
        slots = [pages.table[row // size] * size + row % size for row in rows]
        return pages.cache, padded(slots, WINDOW), counts(rows)

    expected = torch.empty_like(case.q)
    attention.sparse_mla(
        case.q,
        *keys(case.request.window, case.windows),
        *keys(case.request.compressed, case.chosen),
        *(case.sink, SCALE, case.request.positions, case.cos_sin, expected),
        v4_records=True,
    )
    assert error(case.output(), expected) < TOLERANCE


def test_long_prefills_run_alone_and_short_ones_together():
    assert list(attention.prefill_runs([3, 255, 256, 900, 7, 300, 0])) == [
        (slice(0, 258), None),
        (slice(258, 514), 2),
        (slice(514, 1414), 3),
        (slice(1414, 1421), None),
        (slice(1421, 1721), 5),
    ]
