# SPDX-License-Identifier: Apache-2.0
"""The fused route: CUDA kernels on Hopper, and the Triton ones that serve any card."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    HEAD_DIM,
    PAGE_KEYS,
    TILE_KEYS,
    Batch,
    Size,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import new_scores
from vllm.model_executor.kernels.attention.dsa.decode_indexer.paged import (
    compile_paged,
    score_paged,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import (
    MAX_KEYS,
    compile_select,
    select,
)
from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm.overlay.device import current_device
from vllm.overlay.paths.dsv4_indexer import PATH
from vllm.overlay.reasons import failure
from vllm.utils.math_utils import round_up

_MOST_ROWS = 8
# For what a kernel keeps in shared memory beside its arrays.
_SPARE_BYTES = 1024


class Shape(NamedTuple):
    top_k: int
    rows: int
    heads: int
    block_keys: int


# Those whose CUDA kernels some rank lacks.
lacking: set[Shape] = set()


@dataclass(frozen=True)
class Scorer(Kernels):
    file, name = Path(__file__).with_name("score.cuh"), "indexer_score"
    heads: int
    # A group of rows shares each page that it reads.
    rows: int
    block_keys: int = PAGE_KEYS

    @classmethod
    def of(cls, heads: int, rows: int, block_keys: int = PAGE_KEYS) -> "Scorer":
        group = next(n for n in range(_MOST_ROWS, 0, -1) if rows % n == 0)
        return cls(heads, group, block_keys)

    @property
    def warpgroups(self) -> int:
        """The fastest on an H200. One row waits for memory, and more rows do not."""
        return 4 if self.rows == 1 else 5

    @property
    def shared_bytes(self) -> int:
        heads: int = round_up(self.rows * self.heads, 64)
        return heads * (HEAD_DIM + 4) + _SPARE_BYTES

    def constants(self) -> dict[str, object]:
        shape = {"kHeads": self.heads, "kRows": self.rows}
        return shape | {"kBlockKeys": self.block_keys, "kWarpgroups": self.warpgroups}

    def __call__(self, batch: Batch, scores: torch.Tensor) -> None:
        size = batch.size
        splits = size.rows // self.rows
        groups = size.requests * splits
        blocks = min(current_device().sms, groups * size.pages)
        arguments = self.pack(
            queries=batch.queries,
            weights=batch.weights,
            cache=batch.cache,
            table=batch.table,
            lengths=batch.lengths,
            scores=scores,
            block_stride=batch.cache.stride(0),
            table_stride=batch.table.stride(0),
            row_stride=scores.stride(0),
            width=size.width,
            top_k=size.top_k,
            groups=groups,
            groups_per_request=splits,
            blocks=blocks,
        )
        _launch(self, blocks, 128 * self.warpgroups, arguments, batch)


@dataclass(frozen=True)
class Selector(Kernels):
    file, name, threads = Path(__file__).with_name("select.cuh"), "indexer_top_k", 1024
    top_k: int

    @property
    def shared_bytes(self) -> int:
        tiles = self.top_k + self.threads // 4
        return 2 * tiles * (1 + TILE_KEYS) + 4 * self.threads + _SPARE_BYTES

    def constants(self) -> dict[str, object]:
        return {"kTopK": self.top_k, "kMaxKeys": MAX_KEYS}

    def __call__(
        self, batch: Batch, scores: torch.Tensor, indices: torch.Tensor
    ) -> None:
        arguments = self.pack(
            scores=scores,
            lengths=batch.lengths,
            indices=indices,
            row_stride=scores.stride(0),
            width=batch.size.width,
        )
        _launch(self, len(scores), self.threads, arguments, batch)


def can_run(size: Size) -> bool:
    return size.block_keys == PAGE_KEYS or _kernels_for(size) is not None


def run_fused(batch: Batch, indices: torch.Tensor) -> None:
    size, scores = batch.size, new_scores(batch)
    if kernels := _kernels_for(size):
        kernels[0](batch, scores)
        kernels[1](batch, scores, indices)
    elif size.block_keys != PAGE_KEYS:
        raise NotImplementedError("only the CUDA kernels read half pages")
    else:
        score_paged(batch, scores)
        select(batch, scores, indices)


def compile_fused(size: Size) -> None:
    if not _kernels_for(size):
        compile_paged(size.top_k, size.rows, size.heads)
        compile_select(size.top_k)


def shape_of(size: Size) -> Shape:
    return Shape(size.top_k, size.rows, size.heads, size.block_keys)


def _kernels_for(size: Size) -> tuple[Scorer, Selector] | None:
    shape = shape_of(size)
    return None if shape in lacking else cuda_kernels(*shape)


@functools.cache
def cuda_kernels(
    top_k: int, rows: int, heads: int, block_keys: int = PAGE_KEYS
) -> tuple[Scorer, Selector] | None:
    """Compiled and loaded, or None where they cannot be."""
    if not current_device().is_hopper:
        return None
    kernels = Scorer.of(heads, rows, block_keys), Selector(top_k)
    try:
        for kernel in kernels:
            kernel.program().load(kernel.name, kernel.shared_bytes)
    # Such as no NVRTC. The route works without it.
    except Exception as error:
        PATH.report(
            "Triton kernels", failure("the CUDA ones do not build", error), warn=True
        )
        return None
    return kernels


def _launch(
    kernel: Scorer | Selector,
    blocks: int,
    threads: int,
    packed: np.ndarray,
    batch: Batch,
) -> None:
    # The step's metadata is older than any of the model's kernels.
    early = batch.lengths, batch.table
    kernel.program().launch(
        kernel.name, (blocks, 1), threads, packed, kernel.shared_bytes, early=early
    )
