# SPDX-License-Identifier: Apache-2.0
"""An exact top-k of each row of scores.

The best K scores lie in the K tiles with the highest maxima. So a long row takes two
small selections, of tiles and then of keys, and most scores are never read back.
Ties go by position in the tensor, so equal inputs give equal outputs.
"""

from typing import Any

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    TILE_KEYS,
    Batch,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.launch import (
    Launch,
    dependent_launch,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import (
    TILE,
    row_stride,
)
from vllm.triton_utils import tl, triton

TOP_KS = (512, 1024, 2048)
# One program holds a row's tile maxima in its registers.
MAX_KEYS = 1 << 18
_MAX_TILES = tl.constexpr(MAX_KEYS // TILE_KEYS)
_BIN_BITS, _BINS = tl.constexpr(9), tl.constexpr(1 << 9)


def select(batch: Batch, scores: torch.Tensor, indices: torch.Tensor) -> None:
    """Fill each row of `indices`. A short row has all its keys, and then -1."""
    _launch(batch.size.top_k)(
        (len(scores),), scores, batch.lengths, indices, batch.size.width
    )


def compile_select(top_k: int) -> None:
    _launch(top_k).compile(torch.float32, torch.int32, torch.int32, 0)


def _launch(top_k: int) -> Launch:
    options = {"K": top_k, "num_warps": min(top_k // 32, 32)}
    return Launch(indexer_select, options | dependent_launch())


@triton.jit(
    do_not_specialize=["width"],
    do_not_specialize_on_alignment=["lengths_ptr", "out_ptr"],
)
def indexer_select(
    scores_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.tensor,
    K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    # The scoring kernel let this one start only after its own inputs were ready.
    length = tl.minimum(tl.load(lengths_ptr + row), width)
    if USE_PDL:
        tl.extra.cuda.gdc_wait()
    out_ptr += row * K
    slots = tl.arange(0, K)
    if length <= K:
        tl.store(out_ptr + slots, tl.where(slots < length, slots, -1))
    else:
        scores_ptr += row.to(tl.int64) * row_stride(width)
        by_tile = length > K * TILE
        first_ptr = scores_ptr + tl.where(by_tile, width, 0)
        count = tl.where(by_tile, tl.cdiv(length, TILE), length)
        if count <= K * 4:
            high, low = _keep_best_of(out_ptr, first_ptr, count, K, 4)
        elif count <= K * 8:
            high, low = _keep_best_of(out_ptr, first_ptr, count, K, 8)
        elif K * 16 >= _MAX_TILES or count <= K * 16:
            high, low = _keep_best_of(out_ptr, first_ptr, count, K, 16)
        else:
            high, low = _keep_best_of(out_ptr, first_ptr, count, K, 32)
        if by_tile:
            tl.debug_barrier()
            tiles = tl.load(out_ptr + slots)
            keys = tiles[:, None] * TILE + tl.arange(0, TILE)[None, :]
            ranks = _as_integers(tl.load(scores_ptr + keys))
            _keep_best(out_ptr, _by_thread(ranks), _by_thread(keys), high, low)


@triton.jit
def _keep_best_of(
    out_ptr: tl.tensor,
    values_ptr: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
) -> "Any":
    """Store the places of the K best values, and return the range that they lie in."""
    ids = K * tl.arange(0, DEPTH)[:, None] + tl.arange(0, K)[None, :]
    ranks = _as_integers(tl.load(values_ptr + ids, ids < count, float("-inf")))
    # K values reach the lowest of the columns' maxima.
    best = tl.max(ranks, 0)
    high = tl.max(best)
    return high, _keep_best(out_ptr, ranks, ids, high, tl.min(best))


@triton.jit
def _keep_best(
    out_ptr: tl.tensor,
    ranks: tl.tensor,  # [any, K], a column for each thread
    ids: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
) -> tl.tensor:
    """Store the ids of the K highest ranks, which lie from `low` to `high`.

    Returns a tighter `low`.
    """
    # A radix search for the bin, from `high` down, that has the K-th rank. It ends
    # once all in that bin are wanted, or all are equal.
    span = (high - low).to(tl.uint32, bitcast=True).to(tl.float32)
    shift = tl.maximum((span.to(tl.int32, bitcast=True) >> 23) - 126, 1)
    wanted = tl.full((), ranks.shape[1], tl.int32)
    surplus = tl.full((), 1, tl.int1)
    bins = tl.arange(0, _BINS)
    flat = tl.reshape(ranks, (ranks.numel,), can_reorder=True)
    while surplus & (shift > 0):
        shift = tl.maximum(shift - _BIN_BITS, 0)
        depths = (high - flat).to(tl.uint32, bitcast=True) >> shift.to(tl.uint32)
        # The last bin also takes all outside the range, which at worst costs a pass.
        counts = tl.histogram(tl.minimum(depths, _BINS - 1).to(tl.int32), _BINS)
        left = wanted - _cumsum(counts) + counts
        hit = (left > 0) & (left <= counts)
        # Three results of the one bin that is hit, packed to take one reduction.
        found = tl.sum(tl.where(hit, bins << 16 | left << 1 | (left < counts), 0))
        high -= (found >> 16) << shift
        wanted, surplus = (found & 0xFFFF) >> 1, (found & 1) == 1

    low = tl.maximum(high.to(tl.int64) + 1 - (1 << shift), low).to(tl.int32)
    if surplus:
        ranks -= ((ranks == low) & (_count_up(ranks == low) > wanted)).to(tl.int32)
    kept = ranks >= low
    tl.store(out_ptr - 1 + _count_up(kept).to(tl.uint32), ids, kept)
    return low


@triton.jit
def _as_integers(values: tl.tensor) -> tl.tensor:
    """In the same order as the floats."""
    bits = values.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _by_thread(tiles: tl.tensor) -> tl.tensor:
    """Regroup [K, 16] as [16, K], so that a thread keeps the four vectors it loaded."""
    K: tl.constexpr = tiles.shape[0]
    return tl.reshape(tl.permute(tl.reshape(tiles, (4, K, 4)), (0, 2, 1)), (TILE, K))


@triton.jit
def _count_up(marks: tl.tensor) -> tl.tensor:
    """How many marks there are up to and including each place, column after column."""
    ones = marks.to(tl.int32)
    totals = tl.sum(ones, 0)
    return tl.cumsum(ones, 0) + (_cumsum(totals) - totals)[None, :]


@triton.jit
def _cumsum(values: tl.tensor) -> tl.tensor:
    """`tl.cumsum`, with each warp adding up the warps before it in one reduction.

    Triton's has every thread walk through them, which cost the kernel 1 µs of 6.
    """
    WARPS: tl.constexpr = values.shape[0] // 32
    by_warp = tl.reshape(values, (WARPS, 32))
    lanes = tl.arange(0, WARPS if WARPS > 32 else 32)
    totals = tl.gather(tl.sum(by_warp, 1), lanes % WARPS, 0)
    earlier = lanes[None, :] < tl.arange(0, WARPS)[:, None]
    before = tl.sum(tl.where(earlier, totals[None, :], 0), 1)
    return tl.reshape(tl.cumsum(by_warp, 1) + before[:, None], values.shape)
