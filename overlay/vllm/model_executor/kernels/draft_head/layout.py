# SPDX-License-Identifier: Apache-2.0
"""The 4-bit copy of a head. `TiledInt4` in layouts.cuh reads it."""

from dataclasses import dataclass

import torch

from vllm.model_executor.kernels.gemv.layouts import STEP, Layout, Tensors

# A row is (tile, half, g), and a column is (step, MMA / 2, t, MMA % 2, pair, element).
_SPLIT = 2, 8, -1, 2, 4, 2, 2, 2
# Lane 4g + t has a word for each MMA. Its nibbles go by element, pair and half.
_ORDER = 0, 3, 2, 5, 4, 6, 8, 7, 1


@dataclass(frozen=True)
class TiledInt4(Layout):
    bits = 4
    format = "int4"

    def cpp(self) -> str:
        return f"TiledInt4<T, {self.columns}>"

    def sizes(self) -> tuple[int, int, int]:
        return self.value_bytes, self.rows * self.columns // STEP * 2, 0

    def decode(self, one: Tensors) -> torch.Tensor:
        assert one.scales is not None
        tiles = self.rows // 16
        codes = torch.stack([one.values & 15, one.values >> 4], 1)
        codes = codes.view(tiles, -1, 8, 4, 2, 2, 2, 2, 2)
        codes = codes.movedim(tuple(range(len(_ORDER))), _ORDER)
        scales = (
            one.scales.view(torch.bfloat16).view(tiles, -1, 8, 2).permute(0, 3, 2, 1)
        )
        steps = codes.reshape(self.rows, -1, STEP).float() - 8
        return (steps * scales.reshape(self.rows, -1, 1)).flatten(1)


def encode(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and the scales, each with a row for each tile of 16 rows."""
    steps, tiles = weights.float().unflatten(1, (-1, STEP)), len(weights) // 16
    # The largest in size becomes -8, whatever its sign.
    scales = (steps.gather(2, steps.abs().argmax(2, keepdim=True)) / -8).bfloat16()
    codes = ((steps / scales).nan_to_num().round().clamp(-8, 7) + 8).to(torch.uint8)
    codes = codes.view(tiles, *_SPLIT).permute(_ORDER)
    values = (codes[..., 0] | codes[..., 1] << 4).reshape(tiles, -1)
    return values, scales.view(tiles, 2, 8, -1).permute(0, 3, 2, 1).reshape(tiles, -1)
