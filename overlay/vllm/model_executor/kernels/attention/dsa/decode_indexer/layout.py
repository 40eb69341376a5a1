# SPDX-License-Identifier: Apache-2.0
"""How kernels read a page of keys, and how they pass scores on to the top-k.

A row of the score buffer has `width` scores, and then the maximum of each tile of 16.
"""

from typing import Any

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer import batch
from vllm.triton_utils import tl, triton

HEADS = tl.constexpr(batch.HEADS)
HEAD_DIM = tl.constexpr(batch.HEAD_DIM)
PAGE_KEYS = tl.constexpr(batch.PAGE_KEYS)
TILE = tl.constexpr(batch.TILE_KEYS)


def score_bytes(size: batch.Size) -> int:
    """Of one row."""
    return 4 * (size.width + size.width // batch.TILE_KEYS)


def new_scores(rows: batch.Batch) -> torch.Tensor:
    return rows.weights.new_empty((len(rows.weights), score_bytes(rows.size) // 4))


@triton.jit
def row_stride(width: tl.tensor) -> tl.tensor:
    # As a product, from which the compiler can tell that rows are aligned.
    return width // 256 * (256 + 256 // TILE)


@triton.jit
def load_e4m3(ptr: tl.tensor) -> tl.tensor:
    """Load E4M3 values as they are, or as FP16 if `ptr` points to plain bytes."""
    values = tl.load(ptr)
    if values.dtype == tl.uint8:
        # Sign-extend, move the fields to FP16's places, and correct the bias.
        bits = (values.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        values = bits.to(tl.float16, bitcast=True) * 256
    return values


@triton.jit
def load_keys(page_ptr: tl.tensor) -> tl.tensor:
    keys, dims = tl.arange(0, PAGE_KEYS), tl.arange(0, HEAD_DIM)
    return load_e4m3(page_ptr + keys[:, None] * HEAD_DIM + dims[None, :])


@triton.jit
def copy_keys(out_ptr: tl.tensor, places: tl.tensor, page_ptr: tl.tensor) -> None:
    """Copy a page's keys to the rows `places` of a dense matrix."""
    offsets = places[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    tl.store(out_ptr + offsets, load_keys(page_ptr))


@triton.jit
def load_scales(page_ptr: tl.tensor) -> tl.tensor:
    scales_ptr = (page_ptr + PAGE_KEYS * HEAD_DIM).to(tl.pointer_type(tl.float32))
    return tl.load(scales_ptr + tl.arange(0, PAGE_KEYS))


@triton.jit
def store_scores(
    scores_ptr: tl.tensor,  # The first of the rows.
    scores: tl.tensor,  # [PAGE_KEYS, rows]
    page: tl.tensor,
    lengths: "Any",
    width: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Store a page's scores, with -inf past each row's end and nowhere else."""
    TILES: tl.constexpr = PAGE_KEYS // TILE
    rows = tl.arange(0, scores.shape[1])[None, :]
    keys = page * PAGE_KEYS + tl.arange(0, PAGE_KEYS)[:, None]
    tiles = page * TILES + tl.arange(0, TILES)[:, None]
    # This maximum also turns a NaN into the lowest score.
    scores = tl.where(keys < lengths, tl.maximum(scores, -3.4e38), float("-inf"))
    maxima = tl.max(tl.reshape(scores, (TILES, TILE, scores.shape[1])), 1)
    starts = rows * row_stride(width)
    tl.store(scores_ptr + (starts + keys), scores, rows < ROWS)
    tl.store(scores_ptr + (starts + width + tiles), maxima, rows < ROWS)
