# SPDX-License-Identifier: Apache-2.0
"""How the kernels divide their work. A step is 16 rows by 64 columns."""

from dataclasses import dataclass

from vllm.model_executor.layers.fused_moe.dispatch.block.parts import Kind, MlpKind
from vllm.utils.math_utils import cdiv

# The kernels are compiled for each of these largest token counts.
CAPACITIES = (1, 16, 32)
STEP = 64


@dataclass(frozen=True)
class Tiling:
    up_warps: int = 8
    # The bytes of weights that a warp fetches at once.
    up_burst: int = 4096
    # How many more bursts it keeps on their way to the L2.
    up_ahead: int = 0
    up_registers: int = 80
    down_warps: int = 16
    down_burst: int = 3072
    down_ahead: int = 0
    down_registers: int = 64
    warms_l1: bool = True
    # The bytes of the second projection that the first brings to the L2.
    handover: int = 0


def tiling(kind: Kind, capacity: int) -> Tiling:
    return Tiling()


def steps(columns: int, bits: int, burst: int) -> int:
    """The most steps that fit in a burst and divide a row."""
    total, most = columns // STEP, max(burst // (2 * STEP * bits), 1)
    return max(n for n in range(1, most + 1) if total % n == 0)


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
