# SPDX-License-Identifier: Apache-2.0
"""The fused route: CUDA kernels on Hopper, and the Triton ones that serve any card."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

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
from vllm.model_executor.kernels.hopper import HEADERS
from vllm.overlay.measured import of_all_ranks
from vllm.overlay.paths.dsv4_indexer import PATH
from vllm.platforms import current_platform
from vllm.utils.math_utils import round_up

if TYPE_CHECKING:
    from vllm.model_executor.kernels.hopper.nvrtc import Program

DIRECTORIES = (HEADERS, Path(__file__).parent)
_MOST_ROWS = 8
# For what a kernel keeps in shared memory beside its arrays.
_SPARE_BYTES = 1024
# The shapes whose CUDA kernels another rank lacks.
_lacking: set[tuple[int, int, int, int]] = set()


@dataclass(frozen=True)
class Scorer:
    heads: int
    # A group of rows shares each page that it reads.
    rows: int
    block_keys: int = PAGE_KEYS
    name = "indexer_score"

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

    def source(self) -> str:
        return f"""
#include <ptx.cuh>
constexpr int kHeads = {self.heads}, kRows = {self.rows};
constexpr int kBlockKeys = {self.block_keys}, kWarpgroups = {self.warpgroups};
#include <score.cuh>
"""

    def __call__(self, batch: Batch, scores: torch.Tensor) -> None:
        size = batch.size
        splits = size.rows // self.rows
        groups = size.requests * splits
        units = current_platform.num_compute_units(scores.device.index)
        blocks = min(units, groups * size.pages)
        tensors = batch.queries, batch.weights, batch.cache, batch.table, batch.lengths
        words = (
            *(each.data_ptr() for each in (*tensors, scores)),
            *(each.stride(0) for each in (batch.cache, batch.table, scores)),
            *(size.width, size.top_k, groups, splits, blocks),
        )
        _launch(self, blocks, 128 * self.warpgroups, words, batch)


@dataclass(frozen=True)
class Selector:
    top_k: int
    name, threads = "indexer_top_k", 1024

    @property
    def shared_bytes(self) -> int:
        tiles = self.top_k + self.threads // 4
        return 2 * tiles * (1 + TILE_KEYS) + 4 * self.threads + _SPARE_BYTES

    def source(self) -> str:
        return f"""
#include <ptx.cuh>
constexpr int kTopK = {self.top_k}, kMaxKeys = {MAX_KEYS};
#include <select.cuh>
"""

    def __call__(
        self, batch: Batch, scores: torch.Tensor, indices: torch.Tensor
    ) -> None:
        addresses = (each.data_ptr() for each in (scores, batch.lengths, indices))
        words = *addresses, scores.stride(0), batch.size.width
        _launch(self, len(scores), self.threads, words, batch)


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


def agree_on_kernels(sizes: list[Size]) -> None:
    """Every rank of a tensor-parallel group has to call this, with the same sizes."""
    _lacking.clear()
    ranks = of_all_ranks({size for size in sizes if not _kernels_for(size)})
    if theirs := {size for rank in ranks for size in rank if _kernels_for(size)}:
        _lacking.update(map(_shape, theirs))
        reason = "another rank cannot build the CUDA ones"
        PATH.log(f"{PATH.title}: Triton kernels", reason, warn=True)


def _shape(size: Size) -> tuple[int, int, int, int]:
    return size.top_k, size.rows, size.heads, size.block_keys


def _kernels_for(size: Size) -> tuple[Scorer, Selector] | None:
    return None if _shape(size) in _lacking else cuda_kernels(*_shape(size))


@functools.cache
def cuda_kernels(
    top_k: int, rows: int, heads: int, block_keys: int = PAGE_KEYS
) -> tuple[Scorer, Selector] | None:
    """Compiled and loaded, or None where they cannot be."""
    if not (current_platform.is_cuda() and current_platform.is_device_capability(90)):
        return None
    kernels = Scorer.of(heads, rows, block_keys), Selector(top_k)
    try:
        for kernel in kernels:
            compiled(kernel).load(kernel.name, kernel.shared_bytes)
    # Such as no NVRTC. The route works without it.
    except Exception as error:
        failure = f"the CUDA ones do not build ({type(error).__name__}: {error})"
        PATH.log(f"{PATH.title}: Triton kernels", failure, warn=True)
        return None
    return kernels


@functools.cache
def compiled(kernel: Scorer | Selector) -> "Program":
    from vllm.model_executor.kernels.hopper import nvrtc

    return nvrtc.Program(kernel.source(), DIRECTORIES)


def _launch(
    kernel: Scorer | Selector,
    blocks: int,
    threads: int,
    words: tuple[int, ...],
    batch: Batch,
) -> None:
    packed = np.array(words, np.uint64)
    # The step's metadata is older than any of the model's kernels.
    early = batch.lengths, batch.table
    compiled(kernel).launch(
        kernel.name, (blocks, 1), threads, packed, kernel.shared_bytes, early=early
    )
