# SPDX-License-Identifier: Apache-2.0
"""Score many rows of one request against its keys, gathered once as FP16.

With no FP8 instructions the paged kernel widens a page for each two rows, and takes
three times as long.
"""

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import Batch, Size
from vllm.model_executor.kernels.attention.dsa.decode_indexer.heads import sum_heads
from vllm.model_executor.kernels.attention.dsa.decode_indexer.launch import Launch
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import (
    HEAD_DIM,
    HEADS,
    PAGE_KEYS,
    copy_keys,
    load_e4m3,
    load_scales,
    row_stride,
    store_scores,
)
from vllm.triton_utils import tl, triton
from vllm.utils.math_utils import cdiv

# The pages that one program scores.
_RUN = tl.constexpr(64)
Keys = tuple[torch.Tensor, torch.Tensor]


def gathered_bytes(size: Size) -> int:
    return int(size.pages * PAGE_KEYS.value * (2 * HEAD_DIM.value + 4))


def gather_keys(request: Batch) -> Keys:
    """The values and the scales."""
    pages, cache = request.size.pages, request.cache
    scales = request.weights.new_empty(pages * PAGE_KEYS.value)
    values = scales.new_empty((len(scales), HEAD_DIM.value), dtype=torch.float16)
    portable_gather_keys[(pages,)](
        values, scales, cache, request.table, cache.stride(0)
    )
    return values, scales


def score_gathered(keys: Keys, batch: Batch, scores: torch.Tensor) -> None:
    size = batch.size
    _launch(size.rows)(
        (size.requests, cdiv(size.pages, _RUN.value)),
        *(scores, batch.queries.view(torch.uint8), batch.weights, *keys),
        *(batch.lengths, size.keys, size.width),
    )


def compile_gathered(rows: int) -> None:
    half, full, index = torch.float16, torch.float32, torch.int32
    portable_gather_keys.warmup(half, full, torch.uint8, index, 16, grid=(1,))
    _launch(rows).compile(full, torch.uint8, full, half, full, index, 0, 0)


def _launch(rows: int) -> Launch:
    return Launch(portable_score_keys, {"ROWS": rows, "num_stages": 3})


@triton.jit(do_not_specialize_on_alignment=["table_ptr"])
def portable_gather_keys(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    block_stride: tl.tensor,
) -> None:
    page = tl.program_id(0)
    page_ptr = cache_ptr + tl.load(table_ptr + page).to(tl.int64) * block_stride
    keys = page * PAGE_KEYS + tl.arange(0, PAGE_KEYS)
    copy_keys(values_ptr, keys, page_ptr)
    tl.store(scales_ptr + keys, load_scales(page_ptr))


@triton.jit(
    do_not_specialize=["count", "width"],
    do_not_specialize_on_alignment=["lengths_ptr"],
)
def portable_score_keys(
    scores_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    row, first = tl.program_id(0) * ROWS, tl.program_id(1) * _RUN
    rows, dims = tl.arange(0, ROWS)[None, :], tl.arange(0, HEAD_DIM)
    lengths = tl.load(lengths_ptr + row + rows)
    pages = tl.cdiv(tl.minimum(tl.max(lengths), count), PAGE_KEYS)
    queries, weights = (), ()
    for r in tl.static_range(ROWS):
        heads = (row + r) * HEADS + tl.arange(0, HEADS)[None, :]
        queries += (load_e4m3(queries_ptr + heads * HEAD_DIM + dims[:, None]),)  # type: ignore[assignment]
        weights += (tl.load(weights_ptr + heads),)  # type: ignore[assignment]
    scores_ptr += row.to(tl.int64) * row_stride(width)

    for page in range(first, tl.minimum(first + _RUN, pages)):
        keys = page * PAGE_KEYS + tl.arange(0, PAGE_KEYS)[:, None]
        values = tl.load(values_ptr + keys * HEAD_DIM + dims[None, :])
        sums = sum_heads(values, queries, weights, rows, HEADS)
        scores = sums * tl.load(scales_ptr + keys)
        store_scores(scores_ptr, scores, page, lengths, width, ROWS)
