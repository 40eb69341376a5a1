# SPDX-License-Identifier: Apache-2.0
"""Random weights in block-128 E4M3, scaled like a trained model's."""

import torch

BLOCK = 128


def random_weight(
    shape: tuple[int, ...], generator: torch.Generator, gain: float = 1.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return weights that multiply a vector's size by about `gain`, and their scales.

    Blocks differ up to threefold in scale, so a kernel that reads the wrong scale
    is far off.
    """
    *batch, rows, columns = shape
    device = generator.device
    weight = torch.empty(shape, dtype=torch.float8_e4m3fn, device=device)
    for matrix in weight.view(-1, rows, columns):
        values = torch.randn(rows, columns, generator=generator, device=device)
        matrix.copy_((values * 100).clamp(-448, 448))
    blocks = (*batch, rows // BLOCK, columns // BLOCK)
    spread = 0.5 + torch.rand(blocks, generator=generator, device=device)
    return weight, spread * (gain / 100 / columns**0.5)


def dequantize(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    spread = scale.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
    return weight.float() * spread
