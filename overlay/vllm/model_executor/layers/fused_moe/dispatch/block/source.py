# SPDX-License-Identifier: Apache-2.0
"""The constants that one kind of block's kernels are compiled for."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from vllm.model_executor.kernels.gemv.layouts import STEP, Humming, Unquantized, steps
from vllm.model_executor.kernels.gemv.matrix import Stored
from vllm.model_executor.kernels.gemv.norm import MOST_COLUMNS
from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import Kind, MlpKind
from vllm.model_executor.layers.fused_moe.dispatch.block.tiling import (
    Tiling,
    shared_warps,
)

# A router is too small to fill the card with tiles of 16 rows.
GATE_ROWS = 4
# A block of the first projection takes two tiles.
UP_ROWS = 32
_REGISTERS = 65536


@dataclass(frozen=True)
class Source(Kernels):
    file = Path(__file__).with_name("kernels.cuh")
    headers = "layouts", "product", "norm", "arguments"
    kind: Kind
    capacity: int
    tiling: Tiling

    def visits(self, tokens: int) -> int:
        """At most. An expert is visited once for every eight tokens that chose it."""
        routes = tokens * self.kind.router.top_k
        if self.capacity == 1:
            return routes
        return min(routes, self.kind.experts + (routes // 8 if tokens > 8 else 0))

    @cached_property
    def gate_steps(self) -> int:
        return steps(self.kind.hidden, 4, 2048 if self.kind.hidden <= 4096 else 4096)

    @cached_property
    def gate_warps(self) -> int:
        return min(self.kind.hidden // STEP // self.gate_steps, 16)

    @cached_property
    def up_warps(self) -> int:
        """No more than get an equal number of bursts."""
        bursts = self.kind.hidden // STEP // self._up_steps(self.kind.routed)
        rounds = -(-bursts // self.tiling.up.warps)
        return -(-bursts // rounds)

    @cached_property
    def normalizes(self) -> bool:
        """Whether the router takes a norm as its prologue, which pays for one token."""
        kind = self.kind
        is_fit = (self.capacity, kind.dtype) == (1, torch.bfloat16)
        return kind.gate is not None and is_fit and kind.hidden <= MOST_COLUMNS

    @cached_property
    def adds(self) -> bool:
        """Whether a block of `down` has the same columns of both outputs."""
        mlps = self.kind.routed, self.kind.shared
        return len({n and isinstance(n.down.layout, Humming) for n in mlps}) == 1

    @cached_property
    def down_shared_bytes(self) -> int:
        """Each warp has FP32 sums of 16 columns for every token."""
        return self.tiling.down.warps * self.capacity * 16 * 4

    def constants(self) -> dict[str, object]:
        kind, tiling = self.kind, self.tiling
        shared = shared_warps(kind, self.capacity, tiling.down.warps)
        absent = replace(kind.routed, width=0)
        return {
            "T": kind.dtype,
            "Block": self._block(),
            "Router": self._router(),
            "Routed": self._mlp(kind.routed, tiling.down.warps - shared),
            "Shared": self._mlp(kind.shared or absent, shared),
        }

    def _block(self) -> dict[str, object]:
        kind, tiling = self.kind, self.tiling
        unused = Stored(Unquantized(1, kind.hidden, kind.dtype))
        return dict(
            Gate=(kind.gate or unused).cpp(),
            SharedGate=(kind.shared_gate or unused).cpp(),
            kHidden=kind.hidden,
            kTokens=self.capacity,
            kVisits=self.visits(self.capacity),
            kHasGate=kind.gate is not None,
            kHasSharedGate=kind.shared_gate is not None,
            kNormalizes=self.normalizes,
            kPrefetchesDown=tiling.prefetches_down,
            kDownSplits=tiling.down_splits,
            kGateRows=GATE_ROWS,
            kGateWarps=self.gate_warps,
            kGateSteps=self.gate_steps,
            kUpWarps=self.up_warps,
            kUpBlocks=_blocks(self.up_warps, tiling.up.registers),
            kDownBlocks=_blocks(tiling.down.warps, tiling.down.registers),
        )

    def _router(self) -> dict[str, object]:
        router = self.kind.router
        return dict(
            Logit=router.logit,
            Id=router.id,
            kScoring=f"Scoring::{router.scoring.value}",
            kExperts=router.experts,
            kTopK=router.top_k,
            kRenormalizes=router.renormalizes,
            kFactor=float(router.factor),
            kHasBias=router.has_bias,
            kGroups=router.groups,
            kTopGroups=router.top_groups,
            kIsHashed=router.is_hashed,
        )

    def _mlp(self, mlp: MlpKind, down_warps: int) -> dict[str, object]:
        down = mlp.down.layout
        return dict(
            Up=mlp.up.cpp(),
            Down=mlp.down.cpp(),
            kDownValueBytes=mlp.down.sizes()[0],
            kDownScaleBytes=mlp.down.sizes()[1],
            kWidth=mlp.width,
            kBlocks=mlp.up_rows // UP_ROWS,
            kFunction=f"Function::{mlp.activation.function.value}",
            kPairing=f"Pairing::{mlp.pairing.value}",
            kLimit=float(mlp.activation.limit),
            kAlpha=float(mlp.activation.alpha),
            kBeta=float(mlp.activation.beta),
            kUpSteps=self._up_steps(mlp),
            kDownSteps=steps(mlp.width, down.bits, self.tiling.down.burst),
            kDownWarps=down_warps,
        )

    def _up_steps(self, mlp: MlpKind) -> int:
        # A burst has two tiles.
        return steps(self.kind.hidden, mlp.up.layout.bits, self.tiling.up.burst // 2)


def _blocks(warps: int, registers: int) -> int:
    """The blocks an SM must hold, which is how to give ptxas a register limit."""
    return min(max(_REGISTERS // (32 * warps * registers), 1), 32)
