# SPDX-License-Identifier: Apache-2.0
"""The kernels for one query a request, with up to eight heads to a KV head."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vllm.model_executor.kernels.attention.decode.launch import NO_WINDOW, Paged

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

# By the size of a head: a block's warps, and the threads that limit its registers.
# The registers that it leaves let the next kernel start beside it.
_BLOCK = {64: (16, 640), 128: (12, 512), 256: (8, 256)}
_MOST_GROUP = _MOST_TOKENS = 8
# With fewer, one long request among short ones would leave too many SMs idle.
_BLOCKS_A_TOKEN = 4


@dataclass(frozen=True)
class Single(Paged):
    file = Path(__file__).with_suffix(".cuh")
    route, rows = "attend", _MOST_GROUP
    # Whether it keeps to the limit that was tuned on Hopper, and spills elsewhere.
    saves_registers: bool = True

    def __str__(self) -> str:
        return str(self.shape)

    @property
    def warps(self) -> int:
        return _BLOCK[self.shape.size][0]

    @property
    def most_tokens(self) -> int:
        """Zero for heads that these kernels do not take."""
        if self.shape.is_fp8 or self.shape.group > _MOST_GROUP:
            return 0
        return min(self._blocks // _BLOCKS_A_TOKEN, _MOST_TOKENS)

    @property
    def _blocks(self) -> int:
        return self.sms // self.shape.kv_heads

    def blocks(self, tokens: int, requests: int) -> int | None:
        return self._blocks if tokens <= self.most_tokens else None

    def constants(self) -> dict[str, object]:
        bound = _BLOCK[self.shape.size][1] if self.saves_registers else 32 * self.warps
        return super().constants() | {"kBlocks": self._blocks, "kBoundThreads": bound}

    def own_arguments(
        self,
        layer: "FlashAttentionImpl",
        module: "Attention",
        blocks: int,
        causal: bool,
    ) -> dict[str, object] | None:
        return {"window": layer.sliding_window[0] + 1 or NO_WINDOW} if causal else None
