# SPDX-License-Identifier: Apache-2.0
"""Launch one of the small kernels, and offer its work to the next kernel."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from vllm.model_executor.kernels.gemv.norm import RmsNorm
from vllm.model_executor.kernels.jit import fusing
from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm.utils.math_utils import cdiv, round_up

if TYPE_CHECKING:
    from vllm.model_executor.kernels.jit.nvrtc import Node

FP8 = torch.float8_e4m3fn
MOST_HEAD_SIZE = 256
_HEADS_A_BLOCK = 4


@dataclass(frozen=True)
class Small(Kernels):
    file = Path(__file__).with_name("kernels.cuh")
    headers = ("norm",)
    structs = "NormArguments", "ActivationArguments", "RopeArguments"
    dtype: torch.dtype
    has_fp8: bool = True

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def constants(self) -> dict[str, object]:
        return {"T": self.dtype, "kHasFp8": self.has_fp8}

    def normalize(self, norm: RmsNorm) -> None:
        tokens, columns = norm.x.shape
        words = self.pack("NormArguments", norm=norm._asdict(), columns=columns)
        launch, threads = self.program().launch, round_up(columns // 8, 32)
        node = launch("fused_norm", (tokens, 1), threads, words, early=[norm.weight])
        fusing.offer(node, norm)

    def activate(self, x: torch.Tensor) -> torch.Tensor:
        tokens, columns = len(x), x.shape[1] // 2
        output = x.new_empty(tokens, columns)
        words = self.pack("ActivationArguments", x=x, output=output, columns=columns)
        grid = cdiv(columns // 8, 128), tokens
        self.program().launch("fused_activation", grid, 128, words)
        return output

    def rotate(self, rope: "Rope") -> tuple[torch.Tensor, torch.Tensor]:
        dtype = self.dtype if rope.query_scale is None else FP8
        queries = rope.queries.new_empty(rope.queries.shape, dtype=dtype)
        keys = rope.keys.new_empty(rope.keys.shape)
        work = _Rotation(self, rope, queries, keys)
        fusing.offer(work.launch(), work)
        return queries, keys


class Rope(NamedTuple):
    """vLLM's rotary embedding, perhaps after an RMSNorm of each head."""

    positions: torch.Tensor
    # A row for each token, which may be part of a wider one.
    queries: torch.Tensor
    keys: torch.Tensor
    table: torch.Tensor
    query_weight: torch.Tensor | None
    key_weight: torch.Tensor | None
    # With this, the queries are then quantised to FP8.
    query_scale: torch.Tensor | None
    size: int
    is_neox: bool
    epsilon: float
    # It is added to the weights.
    offset: float


class _Write(NamedTuple):
    values: torch.Tensor
    slots: torch.Tensor
    cache: dict[str, object]
    scales: dict[str, object]


@dataclass(frozen=True)
class _Rotation(fusing.MakesKeys):
    kernels: Small
    rope: Rope
    queries: torch.Tensor
    keys: torch.Tensor
    write: _Write | None = None

    def also_write(
        self,
        node: "Node | None",
        key: torch.Tensor,
        value: torch.Tensor,
        slots: torch.Tensor,
        cache: dict[str, object],
        scales: dict[str, object],
    ) -> bool:
        outputs = {n.untyped_storage().data_ptr() for n in (self.queries, self.keys)}
        if not (
            fusing.is_same(key, self.keys)
            and key.shape[-1] == self.rope.size
            and len(slots) == len(value) == len(key)
            and value.untyped_storage().data_ptr() not in outputs
        ):
            return False
        write = _Write(value, slots, cache, scales)
        replace(self, write=write).launch(node)
        fusing.note_fused("cache write in rope")
        return True

    def launch(self, instead_of: "Node | None" = None) -> "Node | None":
        rope, write = self.rope, self.write
        unwritten = dict.fromkeys(("key_scales", "value_scales"))

        def heads(given: torch.Tensor, weight: object, to: object) -> dict[str, object]:
            sizes = {"stride": given.stride(0), "count": given[0].numel() // rope.size}
            return {"from": given, "weight": weight, "to": to, **sizes}

        words = self.kernels.pack(
            "RopeArguments",
            queries=heads(rope.queries, rope.query_weight, self.queries),
            keys=heads(rope.keys, rope.key_weight, self.keys),
            values=write and heads(write.values, None, None),
            epsilon=rope.epsilon,
            offset=rope.offset,
            size=rope.size,
            rotated=rope.table.shape[1],
            is_neox=rope.is_neox,
            has_fp32_table=rope.table.dtype == torch.float32,
            positions=rope.positions,
            table=rope.table,
            query_scale=rope.query_scale,
            slots=write and write.slots,
            cache=write and write.cache,
            **(write.scales if write else unwritten),
        )
        columns = rope.queries.shape[1] + rope.keys.shape[1] * (2 if write else 1)
        grid = cdiv(columns // rope.size, _HEADS_A_BLOCK), len(rope.queries)
        early = [rope.query_weight, rope.key_weight, rope.query_scale, rope.positions]
        early += filter(torch.is_tensor, tree_leaves(write and write.scales))
        launch = self.kernels.program().launch
        return launch(
            "fused_rope", grid, 32 * _HEADS_A_BLOCK, words, 0, early, instead_of
        )
