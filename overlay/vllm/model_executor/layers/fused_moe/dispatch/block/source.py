# SPDX-License-Identifier: Apache-2.0
"""The CUDA source for one kind of block: constants, between the headers."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from vllm.model_executor.kernels import gemv
from vllm.model_executor.kernels.gemv.layouts import CPP_TYPES, STEP, Unquantized, steps
from vllm.model_executor.kernels.gemv.matrix import Stored
from vllm.model_executor.kernels.hopper import HEADERS
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import Kind, MlpKind
from vllm.model_executor.layers.fused_moe.dispatch.block.tiling import (
    Tiling,
    shared_warps,
)

DIRECTORIES = (HEADERS, Path(gemv.__file__).parent, Path(__file__).parent)
# A router is too small to fill the card with tiles of 16 rows.
GATE_ROWS = 4
_REGISTERS = 65536


@dataclass(frozen=True)
class Source:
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

    def __str__(self) -> str:
        kind, tiling = self.kind, self.tiling
        shared = shared_warps(kind, self.capacity, tiling.down.warps)
        absent = replace(kind.routed, width=0)
        return "\n".join(
            (
                *map(_include, ("ptx", "layouts", "product", "arguments")),
                f"using T = {CPP_TYPES[kind.dtype]};",
                self._block(),
                self._router(),
                self._mlp("Routed", kind.routed, tiling.down.warps - shared),
                self._mlp("Shared", kind.shared or absent, shared),
                *map(_include, ("routing", "kernels")),
            )
        )

    def _block(self) -> str:
        kind, tiling = self.kind, self.tiling
        unused = Stored(Unquantized(1, kind.hidden, kind.dtype))
        return _struct(
            "Block",
            Gate=(kind.gate or unused).cpp(),
            SharedGate=(kind.shared_gate or unused).cpp(),
            kHidden=kind.hidden,
            kTokens=self.capacity,
            kVisits=self.visits(self.capacity),
            kHasGate=kind.gate is not None,
            kHasSharedGate=kind.shared_gate is not None,
            kGateRows=GATE_ROWS,
            kGateWarps=self.gate_warps,
            kGateSteps=self.gate_steps,
            kUpWarps=self.up_warps,
            kUpBlocks=_blocks(self.up_warps, tiling.up.registers),
            kDownBlocks=_blocks(tiling.down.warps, tiling.down.registers),
        )

    def _router(self) -> str:
        router = self.kind.router
        return _struct(
            "Router",
            Logit=CPP_TYPES[router.logit],
            Id=CPP_TYPES[router.id],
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

    def _mlp(self, name: str, mlp: MlpKind, down_warps: int) -> str:
        down = mlp.down.layout
        return _struct(
            name,
            Up=mlp.up.cpp(),
            Down=mlp.down.cpp(),
            kWidth=mlp.width,
            kPairing=f"Pairing::{mlp.pairing.value}",
            kLimit=float(mlp.activation.limit),
            kAlpha=float(mlp.activation.alpha),
            kBeta=float(mlp.activation.beta),
            kUpSteps=self._up_steps(mlp),
            kDownSteps=steps(mlp.width, down.bits, self.tiling.down.burst),
            kDownWarps=down_warps,
        )

    def _up_steps(self, mlp: MlpKind) -> int:
        # A burst has a gate tile and an up tile.
        return steps(self.kind.hidden, mlp.up.layout.bits, self.tiling.up.burst // 2)


def _include(name: str) -> str:
    return f"#include <{name}.cuh>"


def _blocks(warps: int, registers: int) -> int:
    """The blocks an SM must hold, which is how to give ptxas a register limit."""
    return min(max(_REGISTERS // (32 * warps * registers), 1), 32)


def _struct(name: str, **members: object) -> str:
    """Names that start with k are constants, and the others are types."""

    def member(key: str, value: object) -> str:
        if not key.startswith("k"):
            return f"using {key} = {value};"
        if isinstance(value, str):
            return f"static constexpr auto {key} = {value};"
        return f"static constexpr {type(value).__name__} {key} = {str(value).lower()};"

    body = "".join(f"  {member(*each)}\n" for each in members.items())
    return f"struct {name} {{\n{body}}};"
