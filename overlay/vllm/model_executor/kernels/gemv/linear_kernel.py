# SPDX-License-Identifier: Apache-2.0
"""The kernel for one layout and one division of its work, and the ones worth timing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.gemv.layouts import (
    STEP,
    Fp8,
    Humming,
    Machete,
    Unquantized,
    steps,
)
from vllm.model_executor.kernels.gemv.matrix import Matrix, Stored
from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm.overlay.device import Device
from vllm.utils.math_utils import cdiv, round_down, round_up

# By the most tokens that a kernel takes: those at which it is timed.
SIZES = {8: (1, 2, 4, 8), 16: (16,), 64: (32, 64)}


class _Shape(NamedTuple):
    most_warps: int
    # The bytes of a tile that a warp fetches at once.
    burst: int
    tiles: int = 1
    token_parts: int = 1


# Every block reads all of its tokens, so many tokens want few blocks of several tiles.
_SHAPES = {
    8: (
        *(_Shape(16, 2048), _Shape(16, 4096), _Shape(16, 1024)),
        *(_Shape(8, 4096), _Shape(8, 2048)),
    ),
    16: (
        *(_Shape(16, 2048), _Shape(8, 2048)),
        *(_Shape(8, 2048, 2), _Shape(8, 1024, 4), _Shape(16, 1024, 2, 2)),
    ),
    64: (
        *(_Shape(8, 2048), _Shape(4, 2048)),
        *(_Shape(8, 2048, 2, 2), _Shape(8, 1024, 4, 4), _Shape(12, 1024, 2, 4)),
    ),
}


@dataclass(frozen=True)
class Kernel(Kernels):
    file, headers = Path(__file__).with_suffix(".cuh"), ("layouts", "product")
    stored: Stored
    dtype: torch.dtype
    tile_rows: int
    warps: int
    steps: int
    # Then `dtype` is only that of the output and of the bias.
    takes_fp8: bool = False
    most_tokens: int = 8
    # Whether it reads the tokens through prologue.cuh's `Transposed`.
    transposes: bool = False
    # A block has so many tiles, and one of so many parts of the tokens.
    tiles: int = 1
    token_parts: int = 1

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
        arguments = self.pack(
            x=x,
            tokens=len(x),
            x_stride=x.stride(0),
            group_stride=x.stride(1),
            tiles=tiles,
            has_fp32_output=fp32,
            biases=bias,
            output=output,
            matrix=matrix.tensors._asdict(),
            token_scales=token_scales,
            token_scale_stride=token_scales is not None and token_scales.numel() > 1,
        )
        launch, threads = self.program().launch, 32 * self.warps
        parts = cdiv(len(x), self.most_tokens // self.token_parts)
        grid = tiles // self.tiles * parts, groups
        launch("linear_gemv", grid, threads, arguments, early=matrix.tensors)
        return output

    def constants(self) -> dict[str, object]:
        layout = self.stored.layout
        if isinstance(layout, Unquantized | Fp8):
            layout = replace(layout, tile_rows=self.tile_rows)
        scales = "RowScale<Weights>" + ", TokenScale<kMostTokens>" * self.takes_fp8
        bias = f"CallBias<T, {int(isinstance(layout, Humming))}>"
        sixteen_bits = "Transposed<T>" if self.transposes else "Plain<T>"
        return {
            "T": self.dtype,
            "kMostTokens": self.most_tokens,
            "kBlockTokens": self.most_tokens // self.token_parts,
            "kTiles": self.tiles,
            "Weights": replace(self.stored, layout=layout).cpp(),
            "Prologue": "FromE4m3<T>" if self.takes_fp8 else sixteen_bits,
            "Input": "Prologue::Input",
            "Finish": f"Epilogue<{scales}, {bias}>",
            **{"kRows": layout.rows, "kColumns": layout.columns},
            **{"kTileRows": self.tile_rows, "kWarps": self.warps, "kSteps": self.steps},
        }


def candidates(
    stored: Stored,
    dtype: torch.dtype,
    device: Device,
    takes_fp8: bool = False,
    most_tokens: int = 8,
    groups: int = 1,
) -> list[Kernel]:
    """A matrix with few rows takes lower tiles, or it would leave SMs idle."""
    layout = stored.layout
    heights = [16]
    if isinstance(layout, Unquantized | Fp8):
        heights = [n for n in (16, 8, 4, 2, 1) if layout.rows % n == 0][:3]
    enough = round_down(device.sms, 16)
    height = next((n for n in heights if layout.rows // n >= enough), heights[-1])
    kernels = []
    for most, burst, tiles, parts in _SHAPES[most_tokens]:
        if tiles > 1 and (height < 16 or layout.rows // groups % (16 * tiles)):
            continue
        if tiles > 2 and not device.is_hopper:  # Four spill registers on Ampere.
            continue
        count = steps(layout.columns, layout.bits, burst)
        bursts = layout.columns // STEP // count
        # No more warps than get an equal number of bursts, and a thread for each row.
        warps = round_up(cdiv(bursts, cdiv(bursts, most)), cdiv(tiles, 2))
        kernel = Kernel(stored, dtype, height, warps, count, takes_fp8, most_tokens)
        kernels.append(replace(kernel, tiles=tiles, token_parts=parts))
    # These layouts have runs of two. Transposing pays from about four tokens.
    if isinstance(layout, Humming | Machete):
        transposing = [replace(each, transposes=True) for each in kernels]
        kernels = [transposing[0], *kernels] if most_tokens == 8 else transposing
    return list(dict.fromkeys(kernels))


def served_tokens(most_tokens: int) -> dict[int, int]:
    """Each number of tokens that such a kernel is for, and the size that decides it."""
    first = max((each for each in SIZES if each < most_tokens), default=0) + 1
    return {
        tokens: min(size for size in SIZES[most_tokens] if size >= tokens)
        for tokens in range(first, most_tokens + 1)
    }
