# SPDX-License-Identifier: Apache-2.0
"""The Triton kernels before and after the tiled route's matrix product."""

from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import (
    PAGE_KEYS,
    copy_keys,
    load_scales,
    row_stride,
    store_scores,
)
from vllm.triton_utils import tl, triton


@triton.jit(
    do_not_specialize=["table_stride", "rows"],
    do_not_specialize_on_alignment=["table_ptr", "lengths_ptr"],
)
def indexer_gather_keys(
    out_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
) -> None:
    """Copy a page, if a row has it. What the others leave behind is never scored."""
    page, request = tl.program_id(0), tl.program_id(1)
    longest = 0
    for row in range(request * rows, (request + 1) * rows):
        longest = tl.maximum(longest, tl.load(lengths_ptr + row))
    if page * PAGE_KEYS < longest:
        block = tl.load(table_ptr + request * table_stride + page).to(tl.int64)
        first = (request.to(tl.int64) * tl.num_programs(0) + page) * PAGE_KEYS
        keys = first + tl.arange(0, PAGE_KEYS)
        copy_keys(out_ptr, keys, cache_ptr + block * block_stride)


@triton.jit(
    do_not_specialize=["table_stride", "rows", "first_page", "width"],
    do_not_specialize_on_alignment=["table_ptr", "lengths_ptr"],
)
def indexer_reduce_heads(
    scores_ptr: tl.tensor,
    products_ptr: tl.tensor,  # [rows, HEADS, the tile's keys]
    weights_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    block_stride: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    first_page: tl.tensor,
    width: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    page, row = first_page + tl.program_id(0), tl.program_id(1).to(tl.int64)
    length = tl.load(lengths_ptr + row)
    if page * PAGE_KEYS < length:
        heads = row * HEADS + tl.arange(0, HEADS)[None, :]
        starts = (heads * tl.num_programs(0) + tl.program_id(0)) * PAGE_KEYS
        products = tl.load(products_ptr + starts + tl.arange(0, PAGE_KEYS)[:, None])
        terms = tl.maximum(products, 0.0) * tl.load(weights_ptr + heads)
        block = tl.load(table_ptr + row // rows * table_stride + page).to(tl.int64)
        scores = tl.sum(terms, 1) * load_scales(cache_ptr + block * block_stride)
        scores_ptr += row * row_stride(width)
        store_scores(scores_ptr, scores[:, None], page, length, width, 1)
