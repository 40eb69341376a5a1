# SPDX-License-Identifier: Apache-2.0
"""The kernels for one query a request, with up to eight heads to a KV head."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from vllm.model_executor.kernels.attention.decode.launch import NO_WINDOW, Paged

if TYPE_CHECKING:
    from vllm.model_executor.kernels.attention.decode.batch import Backend
    from vllm.model_executor.layers.attention import Attention

# By the size of a head: a block's warps, and the threads that limit its registers.
# The registers that it leaves let the next kernel start beside it.
_BLOCK = {64: (16, 640), 128: (12, 512), 256: (8, 256)}
# For a crowd of requests: the blocks of four warps that an SM holds.
_SMALL_BLOCKS = {64: 5, 128: 4, 256: 2}
_MOST_GROUP, _FEW_TOKENS, _CROWD = 8, 8, 16
# With fewer, one long request among short ones would leave too many SMs idle.
_BLOCKS_A_TOKEN = 4


@dataclass(frozen=True)
class Single(Paged):
    file = Path(__file__).with_suffix(".cuh")
    route, rows = "attend", _MOST_GROUP
    # Whether it keeps to the limit that was tuned on Hopper, and spills elsewhere.
    saves_registers: bool = True
    # Whether it has smaller blocks, for the batches that are too large otherwise.
    is_for_crowds: bool = False

    def __str__(self) -> str:
        return f"{self.shape}{', many requests' * self.is_for_crowds}"

    @property
    def warps(self) -> int:
        return 4 if self.is_for_crowds else _BLOCK[self.shape.size][0]

    @property
    def most_tokens(self) -> int:
        """Zero for heads that these kernels do not take."""
        if self.shape.is_fp8 or self.shape.group > _MOST_GROUP:
            return 0
        return min(self._blocks // _BLOCKS_A_TOKEN, self._lanes)

    @property
    def _blocks(self) -> int:
        each = _SMALL_BLOCKS[self.shape.size] if self.is_for_crowds else 1
        return each * self.sms // self.shape.kv_heads

    @property
    def _lanes(self) -> int:
        return _CROWD if self.is_for_crowds else _FEW_TOKENS

    def blocks(self, tokens: int, requests: int) -> int | None:
        fewer = self.is_for_crowds and replace(self, is_for_crowds=False).most_tokens
        return self._blocks if fewer < tokens <= self.most_tokens else None

    def constants(self) -> dict[str, object]:
        bound = _BLOCK[self.shape.size][1] if self.saves_registers else 32 * self.warps
        if self.is_for_crowds and self.saves_registers:
            bound = 32 * self.warps * _SMALL_BLOCKS[self.shape.size]
        own = {
            "kBlocks": self._blocks,
            "kMostTokens": self._lanes,
            "kBoundThreads": bound,
        }
        return super().constants() | own

    def own_arguments(
        self,
        layer: "Backend",
        module: "Attention",
        blocks: int,
        causal: bool,
    ) -> dict[str, object] | None:
        return {"window": layer.sliding_window[0] + 1 or NO_WINDOW} if causal else None
