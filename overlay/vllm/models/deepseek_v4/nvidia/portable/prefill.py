# SPDX-License-Identifier: Apache-2.0
"""The indexer's top-k for prefill rows, with the decode routes' selection."""

from collections.abc import Callable, Iterator
from functools import partial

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
from vllm.models.deepseek_v4.nvidia.portable.gathered import (
    compile_gathered,
    gather_keys,
    gathered_bytes,
    score_gathered,
)

Score = Callable[[Batch, torch.Tensor], None]


def index_prefill(request: Batch, indices: torch.Tensor, budget: int) -> None:
    """Select for one request's rows, with at most `budget` bytes of keys and scores.

    Two rows are scored together, however small the budget is.
    """
    whole, score = request.size, score_paged
    # Gathering is worth at most half the budget: fewer rows a launch would idle SMs.
    if whole.keys > whole.top_k and 2 * gathered_bytes(whole) <= budget:
        budget -= gathered_bytes(whole)
        score = partial(score_gathered, gather_keys(request))
    for rows, size in _slices(whole, budget):
        inputs = (request.queries[rows], request.weights[rows], request.lengths[rows])
        table = request.table.expand(size.requests, -1)
        batch = Batch(size, *inputs, table, request.cache)
        _score_and_select(score, batch, indices[rows])


def compile_prefill(top_k: int) -> None:
    for rows in (1, 2):
        compile_paged(top_k, rows)
        compile_gathered(rows)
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


def _score_and_select(score: Score, batch: Batch, indices: torch.Tensor) -> None:
    scores = new_scores(batch)
    if batch.size.keys > batch.size.top_k:
        score(batch, scores)
    select(batch, scores, indices)
