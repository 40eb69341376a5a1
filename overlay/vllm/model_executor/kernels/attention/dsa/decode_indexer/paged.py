# SPDX-License-Identifier: Apache-2.0
"""Score keys where they lie in the cache, reading a page once for a request's rows."""

from dataclasses import dataclass

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import HEADS, Batch
from vllm.model_executor.kernels.attention.dsa.decode_indexer.heads import sum_heads
from vllm.model_executor.kernels.attention.dsa.decode_indexer.launch import (
    Launch,
    dependent_launch,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import (
    HEAD_DIM,
    PAGE_KEYS,
    load_e4m3,
    load_keys,
    load_scales,
    row_stride,
    store_scores,
)
from vllm.overlay.device import current_device
from vllm.triton_utils import tl, triton

# Every program reads all the groups' lengths, which one warp does for up to 32.
_GROUP_LIMITS = (32, 256)
_RUN = tl.constexpr(32)


@dataclass(frozen=True)
class Tile:
    # A group of rows shares each page that it reads.
    rows: int
    rows_per_dot: int
    # As many as fit in an SM's registers. One more is up to 30% slower.
    programs_per_sm: int


# In order of preference. On Hopper the tensor cores take E4M3.
_HOPPER = (
    Tile(6, 2, 2),
    Tile(5, 1, 2),
    Tile(4, 2, 2),
    Tile(3, 1, 2),
    Tile(2, 2, 3),
    Tile(1, 1, 4),
)
_OTHER = (Tile(2, 1, 2), Tile(1, 1, 2))


def score_paged(batch: Batch, scores: torch.Tensor) -> None:
    size, dtype = batch.size, _operand_dtype()
    tile = _tile(size.rows)
    splits = size.rows // tile.rows
    most = _GROUP_LIMITS[-1] // splits
    programs = tile.programs_per_sm * current_device().sms
    for first in range(0, size.requests, most):
        part = batch.part(first, most)
        groups = part.size.requests * splits
        limit = min(n for n in _GROUP_LIMITS if n >= groups)
        _launch(size.top_k, size.heads, tile, limit)(
            (min(programs, groups * size.pages),),
            part.queries.view(dtype),
            part.weights,
            part.cache.view(dtype),
            part.table,
            part.lengths,
            scores[first * size.rows :] if first else scores,
            part.cache.stride(0),
            part.table.stride(0),
            groups,
            splits,
            size.width,
        )


def compile_paged(top_k: int, rows: int, heads: int = HEADS) -> None:
    operand, index, score = _operand_dtype(), torch.int32, torch.float32
    for limit in _GROUP_LIMITS:
        _launch(top_k, heads, _tile(rows), limit).compile(
            operand, score, operand, index, index, score, 16, 0, 0, 0, 0
        )


def _has_fp8() -> bool:
    return current_device().is_hopper


def _operand_dtype() -> torch.dtype:
    return torch.float8_e4m3fn if _has_fp8() else torch.uint8


def _tile(rows: int) -> Tile:
    tiles = _HOPPER if _has_fp8() else _OTHER
    return next(tile for tile in tiles if rows % tile.rows == 0)


def _launch(top_k: int, heads: int, tile: Tile, group_limit: int) -> Launch:
    options = {
        "K": top_k,
        "HEADS": heads,
        "ROWS": tile.rows,
        "ROWS_PER_DOT": tile.rows_per_dot,
        "PADDED_ROWS": triton.next_power_of_2(tile.rows),
        "GROUP_LIMIT": group_limit,
    }
    return Launch(indexer_score_pages, options | dependent_launch())


@triton.jit(
    do_not_specialize=["table_stride", "num_groups", "groups_per_request", "width"],
    do_not_specialize_on_alignment=["table_ptr", "lengths_ptr"],
)
def indexer_score_pages(
    queries_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    num_groups: tl.tensor,
    groups_per_request: tl.tensor,
    width: tl.tensor,
    K: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    ROWS_PER_DOT: tl.constexpr,
    PADDED_ROWS: tl.constexpr,
    GROUP_LIMIT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Take an equal share of all the groups' pages, however unequal the groups are."""
    if USE_PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    groups = tl.arange(0, GROUP_LIMIT)
    longest = tl.zeros((GROUP_LIMIT,), tl.int32)
    for r in tl.static_range(ROWS):
        length = tl.load(lengths_ptr + groups * ROWS + r, groups < num_groups, 0)
        longest = tl.maximum(longest, tl.minimum(length, width))
    # A row that keeps all its keys needs no scores.
    pages = tl.where(longest > K, tl.cdiv(longest, PAGE_KEYS), 0)
    ends, total = tl.cumsum(pages), tl.sum(pages)
    share = tl.cdiv(total, tl.num_programs(0))
    done = tl.program_id(0) * share
    stop = tl.minimum(done + share, total)

    rows = tl.arange(0, PADDED_ROWS)[None, :]
    heads = tl.arange(0, HEADS * ROWS_PER_DOT)[None, :]
    dims = tl.arange(0, HEAD_DIM)[:, None]
    run = tl.arange(0, _RUN)
    while done < stop:
        group = tl.sum((ends <= done).to(tl.int32))
        begin = tl.max(tl.where(ends <= done, ends, 0))
        end = tl.min(tl.where(ends > done, tl.minimum(ends, stop), stop))
        first, last = done - begin, end - begin
        # The table is read a run at a time, so that no page's load waits for another.
        blocks_ptr = table_ptr + group // groups_per_request * table_stride + run
        blocks = tl.load(blocks_ptr + first, first + run < last, 0)
        row = group * ROWS
        queries, weights = (), ()
        for r in tl.static_range(0, ROWS, ROWS_PER_DOT):
            columns = (row + r) * HEADS + heads
            queries += (load_e4m3(queries_ptr + columns * HEAD_DIM + dims),)  # type: ignore[assignment]
            weights += (tl.load(weights_ptr + columns),)  # type: ignore[assignment]
        lengths = tl.load(lengths_ptr + row + rows, rows < ROWS, 0)
        out_ptr = scores_ptr + row.to(tl.int64) * row_stride(width)

        for start in range(first, last, _RUN):
            later = tl.load(blocks_ptr + start + _RUN, start + _RUN + run < last, 0)
            for page in tl.range(start, tl.minimum(start + _RUN, last), num_stages=3):
                block = tl.sum(tl.where(run == page - start, blocks, 0)).to(tl.int64)
                page_ptr = cache_ptr + block * block_stride
                keys, scales = load_keys(page_ptr), load_scales(page_ptr)
                sums = sum_heads(keys, queries, weights, rows, HEADS)
                scores = sums * scales[:, None]
                store_scores(out_ptr, scores, page, lengths, width, ROWS)
            blocks = later
        done = end
