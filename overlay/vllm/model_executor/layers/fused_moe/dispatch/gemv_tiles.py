# SPDX-License-Identifier: Apache-2.0
"""Tile sizes for the GEMV kernels, from sweeps over five shapes on an H200.

With one token the kernels wait for memory, and want many small programs. Tokens
that share experts find them in the L2, and the limit becomes instructions, nearly
half of them in the final sum. So larger calls give each warp more to add up.
"""

from dataclasses import dataclass

from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.utils.math_utils import cdiv, next_power_of_2

_CHUNK = 16
_WARP = 32
# A chunk takes four registers; ptxas spills if more than this hold weights.
_PRELOAD_REGISTERS = 160


@dataclass(frozen=True)
class Tile:
    rows: int
    warps: int
    # Told no limit, ptxas saves registers by issuing loads late, one after another.
    # A generous limit makes it issue them together.
    max_registers: int | None
    preload: bool = False

    @property
    def threads(self) -> int:
        return self.warps * _WARP


def gate_up_tile(shape: MoEShape, num_tokens: int) -> Tile:
    # Four rows share the work on the activations better, but below 1024 programs
    # they leave SMs short of loads.
    outputs = num_tokens * shape.top_k * shape.intermediate
    warps = _warps(shape.hidden)
    if num_tokens < 4 or outputs < 6144:
        return Tile(4 if outputs >= 4096 else 2, warps, max_registers=128)
    if shape.hidden > 4096:
        return Tile(4, 2, max_registers=128)
    return Tile(8 if outputs >= 16384 else 4, 1, max_registers=168)


def down_tile(shape: MoEShape, num_tokens: int) -> Tile:
    length = shape.top_k * shape.intermediate
    warps = _warps(length)
    steps = cdiv(length, warps * _WARP * _CHUNK)
    outputs = num_tokens * shape.hidden
    if num_tokens > 1 and outputs >= 8192:
        if length > 4096:
            return Tile(16, 4, max_registers=168)
        if length > 2048:
            return Tile(8, 2, max_registers=168)
        if outputs >= 32768:
            return Tile(16, 1, max_registers=168)
        if length > 1024:
            return Tile(8, 1, max_registers=168)
    # With more tokens there are too many programs to start early, and preloading
    # only costs occupancy, unless the rows are very short.
    if num_tokens > 1 or steps * 8 * 4 > _PRELOAD_REGISTERS:
        return Tile(8, warps, max_registers=168, preload=steps == 1)
    if steps > 2:
        # Spare registers here would keep programs from starting beside gate-up's.
        return Tile(8, warps, max_registers=None, preload=True)
    return Tile(4 if warps == 4 else 8, warps, max_registers=168, preload=True)


def _warps(row_length: int) -> int:
    return min(4, next_power_of_2(cdiv(row_length, _WARP * _CHUNK)))
