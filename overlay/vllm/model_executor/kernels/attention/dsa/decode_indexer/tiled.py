# SPDX-License-Identifier: Apache-2.0
"""Score keys with cuBLAS, in tiles that keep within a workspace budget.

A request's keys are gathered once, as FP16, which holds every E4M3 value. The rest of
the budget takes the FP32 products of its heads with one tile of keys at a time.
"""

from dataclasses import dataclass

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    HEAD_DIM,
    HEADS,
    PAGE_KEYS,
    Batch,
    Size,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.launch import Launch
from vllm.model_executor.kernels.attention.dsa.decode_indexer.tiled_kernels import (
    indexer_gather_keys,
    indexer_reduce_heads,
)
from vllm.utils.math_utils import cdiv

# With smaller tiles, launches would take most of the time.
_MIN_TILE_PAGES = 16
_GATHER = Launch(indexer_gather_keys, {})


@dataclass(frozen=True)
class Tiling:
    # How many requests go through the workspace together.
    requests: int
    tile_pages: int
    tiles: int


def plan_tiles(size: Size, budget: int) -> Tiling | None:
    """The fewest equal tiles that fit in `budget` bytes, or None if none does."""
    pages = size.pages
    keys_bytes = pages * PAGE_KEYS * HEAD_DIM * 2
    page_bytes = size.rows * size.heads * PAGE_KEYS * 4
    if together := budget // (keys_bytes + pages * page_bytes):
        return Tiling(min(together, size.requests), pages, 1)
    room = (budget - keys_bytes) // page_bytes
    if room < _MIN_TILE_PAGES:
        return None
    tiles = cdiv(pages, room)
    return Tiling(1, cdiv(pages, tiles), tiles)


def score_tiled(batch: Batch, scores: torch.Tensor, tiling: Tiling) -> None:
    size, pages = batch.size, batch.size.pages
    heads = size.rows * size.heads
    gathered = scores.new_empty(
        (tiling.requests, pages * PAGE_KEYS, HEAD_DIM), dtype=torch.float16
    )
    space = scores.new_empty(tiling.requests * heads * tiling.tile_pages * PAGE_KEYS)
    for first in range(0, size.requests, tiling.requests):
        part = batch.part(first, tiling.requests)
        count = part.size.requests
        paging = (part.cache, part.table, part.lengths, part.cache.stride(0))
        sizes = (part.table.stride(0), size.rows)
        _GATHER((pages, count), gathered, *paging, *sizes)
        queries = part.queries.view(count, heads, -1).to(torch.float16)
        out = scores[first * size.rows :]
        for page in range(0, pages, tiling.tile_pages):
            keys = gathered[:count, page * PAGE_KEYS :][
                :, : tiling.tile_pages * PAGE_KEYS
            ]
            products = space[: count * heads * keys.shape[1]].view(count, heads, -1)
            torch.bmm(queries, keys.mT, torch.float32, out=products)
            _reduce(size.heads)(
                (keys.shape[1] // PAGE_KEYS, count * size.rows),
                *(out, products, part.weights, *paging, *sizes, page, size.width),
            )


def compile_tiled(heads: int = HEADS) -> None:
    paging = (torch.uint8, torch.int32, torch.int32, 16, 0, 0)
    _GATHER.compile(torch.float16, *paging)
    _reduce(heads).compile(torch.float32, torch.float32, torch.float32, *paging, 0, 0)


def _reduce(heads: int) -> Launch:
    return Launch(indexer_reduce_heads, {"HEADS": heads})
