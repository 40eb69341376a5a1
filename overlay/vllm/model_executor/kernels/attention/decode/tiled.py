# SPDX-License-Identifier: Apache-2.0
"""The kernels for drafts, for an FP8 cache, and for many heads to a KV head."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from vllm.model_executor.kernels.attention.decode.launch import NO_WINDOW, Paged
from vllm.utils.math_utils import cdiv, next_power_of_2

if TYPE_CHECKING:
    from vllm.model_executor.kernels.attention.decode.batch import Backend
    from vllm.model_executor.layers.attention import Attention

_STAGE_KEYS = 64
# A lane computes one.
_MOST_UNITS = 32
# The stages in flight hide the memory's latency.
_STAGES_BYTES, _STAGES = 96 << 10, range(3, 7)
_FEWEST_STAGES = 2


@dataclass(frozen=True)
class Tiled(Paged):
    file = Path(__file__).with_suffix(".cuh")
    route = "tiled"
    # The most shared memory that a block may have.
    room: int = 227 << 10

    def __str__(self) -> str:
        return (
            f"{self.shape}, {self.queries} queries"
            if self.queries > 1
            else str(self.shape)
        )

    @property
    def rows(self) -> int:
        return 16 * min(next_power_of_2(cdiv(self.queries * self.shape.group, 16)), 8)

    @property
    def warps(self) -> int:
        """At most four share a tile of rows, since a stage has four tiles of keys."""
        return min(self.rows // 4, 8)

    @property
    def shared_bytes(self) -> int:
        results = self.warps * 16 * (4 * self.shape.size + 40)
        return max(self._stages * self._stage_bytes, results)

    @property
    def _stage_bytes(self) -> int:
        pieces = self.shape.size * self.shape.cached.itemsize // 16
        return _STAGE_KEYS * 16 * ((pieces | 4) + pieces + 1)

    @property
    def _stages(self) -> int:
        wanted = min(max(_STAGES_BYTES // self._stage_bytes, _STAGES[0]), _STAGES[-1])
        return max(min(wanted, self.room // self._stage_bytes), _FEWEST_STAGES)

    def blocks(self, tokens: int, requests: int) -> int | None:
        """However the tokens are split among the requests, each unit has a block."""
        spare = min(requests, tokens) * (self.rows - 1)
        units = (tokens * self.shape.group + spare) // self.rows
        if units > _MOST_UNITS:
            return None
        return max(self.sms // self.shape.kv_heads, units)

    def constants(self) -> dict[str, object]:
        return super().constants() | {
            "Operand": "Fp16" if self.shape.is_fp8 else "T",
            "Query": self.shape.query,
            **{"kRowTiles": self.rows // 16, "kStages": self._stages},
            "kSharedBytes": self.shared_bytes,
        }

    def own_arguments(
        self,
        layer: "Backend",
        module: "Attention",
        blocks: int,
        causal: bool,
    ) -> dict[str, object] | None:
        scales = self.scales(
            query_scales=module._q_scale,
            key_scales=module._k_scale,
            value_scales=module._v_scale,
        )
        before = NO_WINDOW if layer.sliding_window[0] < 0 else layer.sliding_window[0]
        reach = {"before": before, "after": 0 if causal else before}
        return scales and scales | reach | {"blocks": blocks}
