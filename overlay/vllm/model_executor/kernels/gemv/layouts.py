# SPDX-License-Identifier: Apache-2.0
"""How a backend stores a stack of matrices. Each class has a twin in layouts.cuh.

A layout names its twin, lists the tensors that it expects, and decodes one matrix in
torch, which is what the kernels are checked against.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from vllm.model_executor.kernels.jit.kernels import CPP_TYPES
from vllm.utils.math_utils import cdiv, round_up

# The columns that a warp takes at a time, of 16 rows.
STEP = 64
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Tensors(NamedTuple):
    """The fields of `struct Matrix`. Each is dense, with the expert first."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None
    row_scales: torch.Tensor | None = None
    biases: torch.Tensor | None = None


@dataclass(frozen=True)
class Layout(ABC):
    # Of one matrix as stored, with any padding.
    rows: int
    columns: int
    bits: ClassVar[int]

    @property
    @abstractmethod
    def format(self) -> str:
        """The name that tables and logs use."""

    @abstractmethod
    def cpp(self) -> str: ...

    @abstractmethod
    def sizes(self) -> tuple[int, int, int]:
        """One matrix's bytes of values, scales and zero points."""

    @abstractmethod
    def decode(self, one: Tensors) -> torch.Tensor:
        """One matrix in FP32, from its flat bytes, without its row scales."""

    @property
    def value_bytes(self) -> int:
        return self.rows * self.columns * self.bits // 8


@dataclass(frozen=True)
class Unquantized(Layout):
    dtype: torch.dtype
    tile_rows: int = 16
    bits = 16
    format = "bf16"

    def cpp(self) -> str:
        return f"Unquantized<T, {self.rows}, {self.columns}, {self.tile_rows}>"

    def sizes(self) -> tuple[int, int, int]:
        return self.value_bytes, 0, 0

    def decode(self, one: Tensors) -> torch.Tensor:
        return one.values.view(self.dtype).view(self.rows, -1).float()


@dataclass(frozen=True)
class Fp8(Layout):
    # The edge of the square that shares a scale. With 0, there are only row scales.
    block: int = 0
    scale: torch.dtype = torch.float32
    tile_rows: int = 16
    bits = 8

    @property
    def format(self) -> str:
        return "fp8-block" if self.block else "fp8-channel"

    def cpp(self) -> str:
        scale = CPP_TYPES[self.scale]
        sizes = f"{self.rows}, {self.columns}, {self.block}"
        return f"Fp8<T, {sizes}, {scale}, {self.tile_rows}>"

    def sizes(self) -> tuple[int, int, int]:
        edge = self.block
        blocks = cdiv(self.rows, edge) * cdiv(self.columns, edge) if edge else 0
        return self.value_bytes, blocks * self.scale.itemsize, 0

    def decode(self, one: Tensors) -> torch.Tensor:
        values = one.values.view(torch.float8_e4m3fn).view(self.rows, -1).float()
        if one.scales is not None:
            scales = one.scales.view(self.scale).float()
            scales = scales.view(cdiv(self.rows, self.block), -1)
            scales = scales.repeat_interleave(self.block, 0)[: self.rows]
            values *= scales.repeat_interleave(self.block, 1)[:, : self.columns]
        return values


@dataclass(frozen=True)
class SwizzledMxfp4(Layout):
    """triton_kernels' layout for Hopper."""

    bits = 4
    format = "mxfp4"

    def cpp(self) -> str:
        return f"SwizzledMxfp4<{self.rows}, {self.columns}>"

    def sizes(self) -> tuple[int, int, int]:
        scales = round_up(self.rows, 256) * round_up(self.columns, 128) // 32
        return self.value_bytes, scales, 0

    def decode(self, one: Tensors) -> torch.Tensor:
        halves = one.values.view(torch.int16)
        last = halves >> 11 & 8 | halves >> 9 & 6 | halves >> 13 & 1
        others = [halves >> 12 - n & 8 | halves >> 6 - n & 7 for n in (0, 3, 6)]
        codes = torch.stack([*others, last], -1)
        # Tile, row pair, step, odd row, run, MMA, odd column, high column, high row.
        codes = codes.view(self.rows // 16, 4, -1, 2, 4, 4, 2, 2, 2)
        values = _e2m1(codes.permute(0, 8, 1, 3, 2, 5, 7, 4, 6))
        assert one.scales is not None
        scales = one.scales.view(torch.float8_e8m0fnu).float()
        scales = scales.view(cdiv(self.rows, 256), 8, -1, 2, 8, 2, 2)
        scales = scales.permute(0, 3, 1, 6, 4, 2, 5).flatten(0, 4).flatten(1)
        return _scaled(values, scales[: self.rows, : self.columns // 32])


@dataclass(frozen=True)
class Humming(Layout):
    """Humming's 4-bit layout for 16-bit activations."""

    # "kE2m1", "kSignAndSize", "kOffsetBy8" or "kZeroPoints".
    nibbles: str
    group: int
    scale: torch.dtype
    bits = 4

    @property
    def format(self) -> str:
        if self.nibbles != "kE2m1":
            return "int4"
        return "mxfp4" if self.scale == torch.float8_e8m0fnu else "nvfp4"

    def cpp(self) -> str:
        return (
            f"Fragments<T, {self.rows}, {self.columns}, Nibbles::{self.nibbles}, "
            f"{self.group}, {self._loads()}>"
        )

    def sizes(self) -> tuple[int, int, int]:
        groups = self.rows * self.columns // self.group
        zero_points = groups // 2 if self.nibbles == "kZeroPoints" else 0
        return self.value_bytes, groups * self.scale.itemsize, zero_points

    def decode(self, one: Tensors) -> torch.Tensor:
        # 16 columns, 64 rows, row, run, 16 rows, odd column, high row, high column.
        codes = _nibbles(one.values).view(-1, self.rows // 64, 8, 4, 4, 2, 2, 2)
        codes = codes.permute(1, 4, 6, 2, 0, 7, 3, 5)
        if self.nibbles == "kE2m1":
            values = _e2m1(codes)
        elif self.nibbles == "kSignAndSize":
            values = torch.where(codes < 8, codes.float(), 8 - codes.float())
        else:
            values = codes.reshape(self.rows, -1, self.group).float()
            if one.zero_points is None:
                values -= 8
            else:
                zero_points = self._zero_points(one.zero_points)
                values -= _by_row(zero_points, self.rows)[..., None]
        assert one.scales is not None
        return _scaled(values, _by_row(self._scales(one.scales), self.rows))

    def _loads(self) -> str:
        return f"Pair<{CPP_TYPES[self.scale]}>, NibblePair"

    def _scales(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(self.scale).float()

    def _zero_points(self, flat: torch.Tensor) -> torch.Tensor:
        return _nibbles(flat)


@dataclass(frozen=True)
class Marlin(Humming):
    """The same, but for scales and zero points narrower than 16 bits.

    Those are interleaved, and NVFP4's scales only claim to be E4M3.
    """

    def _loads(self) -> str:
        scales = {
            torch.float8_e8m0fnu: "Interleaved<E8m0>",
            torch.float8_e4m3fn: "Interleaved<E5m3>",
        }.get(self.scale, f"Pair<{CPP_TYPES[self.scale]}>")
        return f"{scales}, Interleaved<u32, 4>"

    def _scales(self, flat: torch.Tensor) -> torch.Tensor:
        if self.scale.itemsize == 1:
            flat = flat.view(-1, 2, 2).mT.flatten()
        if self.scale == torch.float8_e4m3fn:
            return (flat.short() << 7).view(torch.float16).float()
        return flat.view(self.scale).float()

    def _zero_points(self, flat: torch.Tensor) -> torch.Tensor:
        return _nibbles(flat).view(-1, 2, 4).mT.flatten()


@dataclass(frozen=True)
class HummingForFp8(Layout):
    """Humming's MXFP4 layout for FP8 activations in groups of 128."""

    bits = 4
    format = "mxfp4"

    def cpp(self) -> str:
        return f"HummingForFp8<{self.rows}, {self.columns}>"

    def sizes(self) -> tuple[int, int, int]:
        return self.value_bytes, self.value_bytes // 16, 0

    def decode(self, one: Tensors) -> torch.Tensor:
        nibbles = _nibbles(one.values)
        codes = nibbles.view(-1, 2, 4) & 7 | nibbles.view(-1, 4, 2).mT & 8
        # Step, tile, row, run, 32 columns, high row, 16 columns, column.
        codes = codes.reshape(-1, self.rows // 16, 8, 4, 2, 2, 2, 4)
        values = _e2m1(codes.permute(1, 5, 2, 0, 4, 6, 3, 7))
        assert one.scales is not None
        return _scaled(values, _by_row(one.scales.float().exp2(), self.rows))


@dataclass(frozen=True)
class Machete(Layout):
    """INT4 with scales in the activations' dtype. It is never a stack."""

    group: int
    dtype: torch.dtype
    has_zero_points: bool
    bits = 4
    format = "int4"

    def cpp(self) -> str:
        zero_points = str(self.has_zero_points).lower()
        return f"Machete<T, {self.rows}, {self.columns}, {self.group}, {zero_points}>"

    def sizes(self) -> tuple[int, int, int]:
        scales = self.rows * self.columns // self.group * self.dtype.itemsize
        return self.value_bytes, scales, scales if self.has_zero_points else 0

    def decode(self, one: Tensors) -> torch.Tensor:
        def by_row(flat: torch.Tensor | None) -> torch.Tensor:
            assert flat is not None
            return flat.view(self.dtype).view(-1, self.rows).T.float()

        # Step, tile, row, run, MMA, odd column, high column, high row.
        codes = _nibbles(one.values).view(-1, self.rows // 16, 8, 4, 4, 2, 2, 2)
        codes = codes.permute(1, 7, 2, 0, 4, 6, 3, 5)
        values, scales = codes.reshape(self.rows, -1, self.group), by_row(one.scales)
        if not self.has_zero_points:
            return _scaled(values.float() - 8, scales)
        zero_points = (-by_row(one.zero_points) / scales).nan_to_num().round()
        return _scaled(values - zero_points[..., None], scales)


@dataclass(frozen=True)
class PerRow:
    """A scale or a bias for each row. With one row, it is the whole matrix's."""

    dtype: torch.dtype
    rows: int
    in_hummings_order: bool = False

    def cpp(self) -> str:
        name = "HummingPerRow" if self.in_hummings_order else "PerRow"
        return f"{name}<{CPP_TYPES[self.dtype]}, {self.rows}>"

    @property
    def size(self) -> int:
        return self.rows * self.dtype.itemsize

    def decode(self, flat: torch.Tensor) -> torch.Tensor:
        values = flat.view(self.dtype).float()
        if self.in_hummings_order:
            return values.view(-1, 4, 4, 2).transpose(1, 2).flatten()
        return values


@dataclass(frozen=True)
class MarlinSecondScale(PerRow):
    """Of a whole NVFP4 matrix. It makes up for the activations' exponent bias."""

    activations: torch.dtype = torch.bfloat16

    def cpp(self) -> str:
        return "MarlinSecondScale<T>"

    def decode(self, flat: torch.Tensor) -> torch.Tensor:
        return super().decode(flat) * torch.finfo(self.activations).smallest_normal


def steps(columns: int, bits: int, burst: int) -> int:
    """The most steps that fit in `burst` bytes and divide a row."""
    total, most = columns // STEP, max(burst // (2 * STEP * bits), 1)
    return max(n for n in range(1, most + 1) if total % n == 0)


def _nibbles(flat: torch.Tensor) -> torch.Tensor:
    return torch.stack([flat & 15, flat >> 4], -1).flatten()


def _e2m1(codes: torch.Tensor) -> torch.Tensor:
    values = torch.tensor([*_E2M1, *(-size for size in _E2M1)], device=codes.device)
    return values[codes.int()]


def _by_row(flat: torch.Tensor, rows: int) -> torch.Tensor:
    """Humming has a value for each group and row, with each 8 x 8 rows transposed."""
    return flat.view(-1, rows // 64, 8, 8).mT.reshape(-1, rows).T


def _scaled(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return values.reshape(*scales.shape, -1).mul_(scales[..., None]).flatten(1)
