# SPDX-License-Identifier: Apache-2.0
"""The kernel for one layout and one division of its work, and the ones worth timing."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from vllm.model_executor.kernels.gemv.layouts import (
    CPP_TYPES,
    STEP,
    Fp8,
    Humming,
    Unquantized,
    steps,
)
from vllm.model_executor.kernels.gemv.matrix import Matrix, Stored
from vllm.model_executor.kernels.hopper import HEADERS, nvrtc
from vllm.utils.math_utils import cdiv

DIRECTORIES = (HEADERS, Path(__file__).parents[1], Path(__file__).parent)
# About as many as a Hopper card has SMs.
_ENOUGH_TILES = 128
# The most warps of a block, and the bytes of weights that each fetches at once.
_SHAPES = ((16, 2048), (16, 4096), (8, 4096), (16, 1024))


@dataclass(frozen=True)
class Kernel:
    stored: Stored
    dtype: torch.dtype
    tile_rows: int
    warps: int
    steps: int
    # Then `dtype` is only that of the output and of the bias.
    takes_fp8: bool = False

    def __call__(
        self,
        matrix: Matrix,
        x: torch.Tensor,
        bias: torch.Tensor | None = None,
        fp32: bool = False,
        token_scales: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """An `x` of [tokens, groups, K] gives each group an equal share of the rows."""
        groups = x.shape[1:-1].numel()
        rows = self.stored.layout.rows // groups
        dtype = torch.float32 if fp32 else self.dtype
        output = x.new_empty((*x.shape[:-1], rows), dtype=dtype)
        tiles = rows // self.tile_rows
        sizes = len(x), x.stride(0), x.stride(1), tiles, fp32
        others = bias, output, *matrix.tensors, token_scales
        addresses = (0 if each is None else each.data_ptr() for each in others)
        scale_stride = token_scales is not None and token_scales.numel() > 1
        words = np.array([x.data_ptr(), *sizes, *addresses, scale_stride], np.uint64)
        grid, threads = (tiles, groups), 32 * self.warps
        compiled(self).launch("linear_gemv", grid, threads, words, early=matrix.tensors)
        return output

    def source(self) -> str:
        layout = self.stored.layout
        if isinstance(layout, Unquantized | Fp8):
            layout = replace(layout, tile_rows=self.tile_rows)
        return f"""
#include <ptx.cuh>
#include <layouts.cuh>
#include <product.cuh>
using T = {CPP_TYPES[self.dtype]};
using Weights = {replace(self.stored, layout=layout).cpp()};
constexpr int kRows = {layout.rows}, kColumns = {layout.columns};
constexpr int kTileRows = {self.tile_rows};
constexpr int kWarps = {self.warps}, kSteps = {self.steps};
constexpr bool kTakesFp8 = {int(self.takes_fp8)};
constexpr bool kHasHummingsBiases = {int(isinstance(layout, Humming))};
#include <kernel.cuh>
"""


@functools.cache
def compiled(kernel: Kernel) -> nvrtc.Program:
    return nvrtc.Program(kernel.source(), DIRECTORIES)


def candidates(
    stored: Stored, dtype: torch.dtype, takes_fp8: bool = False
) -> list[Kernel]:
    """A matrix with few rows takes lower tiles, or it would leave SMs idle."""
    layout = stored.layout
    heights = [16]
    if isinstance(layout, Unquantized | Fp8):
        heights = [n for n in (16, 8, 4, 2, 1) if layout.rows % n == 0][:3]
    height = next(
        (n for n in heights if layout.rows // n >= _ENOUGH_TILES), heights[-1]
    )
    kernels = []
    for most, burst in _SHAPES:
        count = steps(layout.columns, layout.bits, burst)
        bursts = layout.columns // STEP // count
        # No more warps than get an equal number of bursts.
        warps = cdiv(bursts, cdiv(bursts, most))
        kernels.append(Kernel(stored, dtype, height, warps, count, takes_fp8))
    return list(dict.fromkeys(kernels))
