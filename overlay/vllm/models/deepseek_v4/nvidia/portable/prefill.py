# SPDX-License-Identifier: Apache-2.0
"""The indexer's top-k for prefill rows, with the decode routes' kernels."""

from collections.abc import Iterator

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import Batch, Size
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import (
    new_scores,
    score_bytes,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.paged import (
    compile_paged,
    score_paged,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import (
    compile_select,
    select,
)


def index_prefill(request: Batch, indices: torch.Tensor, budget: int) -> None:
    """Select for one request's rows, with at most `budget` bytes of scores at a time.

    Two rows are scored together, however small the budget is.
    """
    for rows, size in _slices(request.size, budget):
        inputs = (request.queries[rows], request.weights[rows], request.lengths[rows])
        table = request.table.expand(size.requests, -1)
        _score_and_select(Batch(size, *inputs, table, request.cache), indices[rows])


def compile_prefill(top_k: int) -> None:
    for rows in (1, 2):
        compile_paged(top_k, rows)
    compile_select(top_k)


def _slices(whole: Size, budget: int) -> Iterator[tuple[slice, Size]]:
    """Each pair of rows passes for a request, and so shares the pages that it reads."""
    paired = whole.rows - whole.rows % 2
    step = 2 * max(1, budget // (2 * score_bytes(whole)))
    for first in range(0, paired, step):
        count = min(step, paired - first)
        yield slice(first, first + count), Size(count // 2, 2, whole.keys, whole.top_k)
    if paired < whole.rows:
        yield slice(paired, whole.rows), Size(1, 1, whole.keys, whole.top_k)


def _score_and_select(batch: Batch, indices: torch.Tensor) -> None:
    scores = new_scores(batch)
    if batch.size.keys > batch.size.top_k:
        score_paged(batch, scores)
    select(batch, scores, indices)
