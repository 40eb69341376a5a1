# SPDX-License-Identifier: Apache-2.0
"""The indexer's score on tensor cores: a weighted sum of each head's ReLU(q · k)."""

from typing import Any

from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import PAGE_KEYS
from vllm.triton_utils import tl, triton


@triton.jit
def sum_heads(
    keys: tl.tensor,
    queries: "Any",
    weights: "Any",
    rows: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """A page's scores before the keys' scales, with a column for each of `rows`.

    Each item of the tuples `queries` and `weights` has the heads of one row or of two.
    """
    sums = tl.zeros((PAGE_KEYS, rows.shape[1]), tl.float32)
    for n in tl.static_range(len(queries)):
        terms = tl.maximum(tl.dot(keys, queries[n]), 0.0) * weights[n]
        sums = _sum_into(sums, terms, rows - n * (terms.shape[1] // HEADS), HEADS)
    return sums


@triton.jit
def _sum_into(
    sums: tl.tensor, terms: tl.tensor, rows: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """Sum the heads of one row or of two, into the columns where `rows` is 0 and 1."""
    if terms.shape[1] > HEADS:
        pair = tl.reshape(terms, (PAGE_KEYS, 2, HEADS))
        first, second = tl.split(tl.permute(pair, (0, 2, 1)))
        sums = tl.where(rows == 1, tl.sum(second, 1, keep_dims=True), sums)
    else:
        first = terms
    return tl.where(rows == 0, tl.sum(first, 1, keep_dims=True), sums)
