# SPDX-License-Identifier: Apache-2.0
"""How the kernels divide their work. A step is 16 rows by 64 columns."""

from dataclasses import dataclass, replace

from vllm.model_executor.kernels.gemv.layouts import SwizzledMxfp4
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import Kind, MlpKind
from vllm.overlay.device import Device
from vllm.utils.math_utils import cdiv

# The kernels are compiled for each of these largest token counts.
CAPACITIES = (1, 8, 16, 64)


@dataclass(frozen=True)
class Shape:
    """Of one kernel's blocks."""

    warps: int
    # The bytes of weights that a warp fetches at once.
    burst: int
    registers: int


@dataclass(frozen=True)
class Tiling:
    up: Shape
    down: Shape
    # How many blocks of `down` share 16 columns.
    down_splits: int = 1
    # Whether `up` brings the second projection's weights to the L2 as it ends.
    prefetches_down: bool = False


# For other GPUs, where Hopper's tight limits on registers spill. The last is for one
# with more SMs than the second projection has tiles.
_UNSWEPT = (
    Tiling(Shape(4, 4096, 128), Shape(16, 4096, 128)),
    Tiling(Shape(8, 2048, 128), Shape(16, 2048, 128)),
    Tiling(Shape(2, 4096, 128), Shape(8, 3072, 128), down_splits=2),
)


def capacity_for(tokens: int) -> int:
    return next(each for each in CAPACITIES if each >= tokens)


def choices(device: Device) -> range:
    """The tuner times each of these."""
    return range(1 if device.is_hopper else len(_UNSWEPT))


def tiling(kind: Kind, capacity: int, device: Device, choice: int = 0) -> Tiling:
    """Hopper's is from sweeps over the built-in models."""
    if not device.is_hopper:
        chosen = _UNSWEPT[choice]
        # The count of a tile's blocks is cleared by a kernel that one token skips.
        return chosen if capacity > 1 else replace(chosen, down_splits=1)
    # With more blocks than SMs, two of `down` have to fit on one.
    is_wide = kind.hidden // 16 > device.sms
    up, down = _up(kind, capacity, is_wide), _down(kind, capacity, is_wide)
    if capacity == 1:
        size = kind.router.top_k * kind.routed.down.layout.value_bytes
        return Tiling(up, down, prefetches_down=size <= device.l2_bytes // 2)
    # A few more tiles than SMs would give some SMs twice the work of the others.
    if is_wide and kind.hidden // 16 <= 3 * device.sms // 2:
        return Tiling(up, Shape(8, 3072, 80), down_splits=2)
    return Tiling(up, down)


def _up(kind: Kind, capacity: int, is_wide: bool) -> Shape:
    layout = kind.routed.up.layout
    if layout.bits == 16 and capacity == 1 and is_wide:
        return Shape(8, 8192, 128)
    if layout.bits == 16 or (capacity == 1 and isinstance(layout, SwizzledMxfp4)):
        return Shape(8, 4096, 80)
    if capacity == 1 and kind.shared:
        return Shape(8, 2048, 64) if layout.bits == 8 else Shape(4, 4096, 96)
    if isinstance(layout, SwizzledMxfp4):
        return Shape(4, 4096, 96)
    return Shape(2 if layout.bits == 4 and capacity > 8 else 4, 4096, 128)


def _down(kind: Kind, capacity: int, is_wide: bool) -> Shape:
    if capacity == 1:
        if is_wide and kind.routed.up.layout.bits == 16:
            return Shape(16, 2048, 64)
        return Shape(12, 4096, 80) if is_wide or kind.shared else Shape(24, 2048, 80)
    if is_wide:
        return Shape(16, 2048, 64) if kind.shared else Shape(16, 3072, 64)
    if capacity > 16 and kind.routed.down.layout.bits > 4:
        return Shape(16, 6144, 128)
    return Shape(32, 2048, 64)


def shared_warps(kind: Kind, capacity: int, warps: int) -> int:
    """The shared expert's part of the second projection's warps."""
    if kind.shared is None:
        return 0
    visits = kind.router.top_k * min(capacity, 4) * kind.experts / kind.router.experts
    own, routed = _work(kind.shared), visits * _work(kind.routed)
    return min(cdiv(warps * own, round(own + routed)), warps // 2)


def _work(mlp: MlpKind) -> int:
    # Below 8 bits, decoding takes as long as reading.
    return mlp.width * max(mlp.down.layout.bits, 6)
