# SPDX-License-Identifier: Apache-2.0
"""Random caches and top-k rows of DeepSeek-V4."""

import torch

HEAD_DIM, NOPE_DIM, ROPE_DIM = 512, 448, 64
_DATA_BYTES, _SCALE_BYTES = NOPE_DIM + 2 * ROPE_DIM, 8


def random_cache(
    blocks: int, block_size: int, generator: torch.Generator
) -> torch.Tensor:
    """In the layout fp8_ds_mla: a block has its keys, and then their E8M0 scales."""
    device = generator.device
    keys = torch.randn(blocks, block_size, HEAD_DIM, generator=generator, device=device)
    nope = keys[..., :NOPE_DIM].to(torch.float8_e4m3fn).view(torch.uint8)
    rope = keys[..., NOPE_DIM:].bfloat16().view(torch.uint8)
    shape = (blocks, block_size * _SCALE_BYTES)
    scales = torch.randint(126, 128, shape, generator=generator, device=device).byte()
    cache = torch.cat([torch.cat([nope, rope], -1).flatten(1), scales], 1)
    return cache.view(blocks, block_size, _DATA_BYTES + _SCALE_BYTES)


def topk_row(
    candidates: int, width: int, generator: torch.Generator, holes: bool = False
) -> torch.Tensor:
    """Distinct positions, with -1 after them or, with `holes`, among them."""
    device = generator.device
    row = torch.full((width,), -1, dtype=torch.int32, device=device)
    chosen = torch.randperm(candidates, generator=generator, device=device)[:width]
    row[: len(chosen)] = chosen
    return (
        row[torch.randperm(width, generator=generator, device=device)] if holes else row
    )
