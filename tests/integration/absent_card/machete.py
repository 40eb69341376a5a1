# SPDX-License-Identifier: Apache-2.0
"""Machete's repacking operator, from the layout of a warpgroup MMA's first operand."""

import torch

from tests.integration.absent_card import compilers


def install():
    compilers.RESULTS["_C::machete_prepack_B"] = prepack
    compilers.RESULTS["_C::machete_mm"] = lambda x, w, *_: x.new_zeros(
        len(x), w.shape[1]
    )


def prepack(packed, *_):
    """`packed` has eight columns of a row in each word."""
    depth, width = 8 * len(packed), packed.shape[1]
    column, row = torch.meshgrid(
        torch.arange(depth), torch.arange(width), indexing="ij"
    )
    codes = packed.repeat_interleave(8, 0) >> column % 8 * 4 & 15
    thread = row // 16 * 32 + row % 8 * 4 + column % 8 // 2
    word = (column // 64 * 2 * width + thread) * 4 + column % 64 // 16
    nibble = column % 2 * 4 + column % 16 // 8 * 2 + row % 16 // 8
    words = torch.zeros(packed.numel(), dtype=torch.int64)
    words.index_add_(0, word.flatten(), (codes << 4 * nibble).flatten())
    return words.int().view(packed.shape)
