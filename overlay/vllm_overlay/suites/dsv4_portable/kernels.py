# SPDX-License-Identifier: Apache-2.0
"""Our compressor and query kernels, beside the Triton ones that stock has for them.

Stock's need FP8 instructions, which the interpreter and Hopper have.
"""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from vllm.models.deepseek_v4.common.ops import fused_indexer_q
from vllm.models.deepseek_v4.compressor import DeepseekCompressor
from vllm.models.deepseek_v4.nvidia.portable.compressor import PortableCompressor
from vllm.models.deepseek_v4.nvidia.portable.queries import quantize_queries
from vllm.platforms import current_platform

_POSITIONS, _UNWRITTEN = 512, 0x55
# The two add in different orders, which now and then changes a rounding.
TOLERANCE = 0.005


def differing(ours: torch.Tensor, stock: torch.Tensor) -> float:
    """The share of the bytes that either has written in which they differ."""
    ours, stock = ours.view(torch.uint8), stock.view(torch.uint8)
    written = (ours != _UNWRITTEN) | (stock != _UNWRITTEN)
    return float((ours != stock)[written].float().mean())


def compressed(dim: int, ratio: int, device: str) -> list[torch.Tensor]:
    """Our cache and stock's, after tokens that end a run, that do not, and padding."""
    random = torch.Generator(device).manual_seed(0)
    page, rows = (4 if ratio == 4 else 8), 256 // ratio
    width = dim * (2 if ratio == 4 else 1)
    blocks = 2 * _POSITIONS // page
    with torch.device(device):
        positions = torch.tensor([ratio - 1, ratio, 3 * ratio - 1, 511, 255, 255])
        slots = torch.tensor([rows, 1, 2 * rows - 1, 2 * rows, 0, -1])
        # Layers share blocks, so a page is only part of one.
        states = torch.randn(blocks, page + 1, 2 * width, generator=random)[:, :page]
        metadata = SimpleNamespace(
            slot_mapping=torch.tensor([0, 0, 0, 0, -1, 0]),
            token_to_req_indices=torch.tensor([0, 0, 1, 1, 0, 0], dtype=torch.int32),
            block_table=torch.randperm(blocks, generator=random).int().view(2, -1),
            block_size=page,
        )
        norm = torch.randn(dim, generator=random).bfloat16()
        rotary = SimpleNamespace(cos_sin_cache=_cos_sin(random))
        shape = (3, rows + 4, 584 if dim == 512 else 132)
        caches = torch.full((2, *shape), _UNWRITTEN, dtype=torch.uint8)
    for kind, cache in zip(
        (PortableCompressor, DeepseekCompressor), caches, strict=True
    ):
        # On NVIDIA, stock would take its CuTe kernel for the wide keys.
        with mock.patch.object(current_platform, "is_cuda", lambda: False):
            _compressor(kind, ratio, norm, cache[:, :rows])._compress_norm_rope_store(
                *(metadata, states, width, positions, rotary),
                {"keys": SimpleNamespace(slot_mapping=slots)},
                {},
            )
    return list(caches)


def queries(tokens: int, device: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Our codes and weights, and stock's. Heads differ in size, and one is zero."""
    random = torch.Generator(device).manual_seed(0)
    with torch.device(device):
        sizes = torch.logspace(-3, 3, 64)[:, None] * (torch.arange(64) != 5)[:, None]
        q = (torch.randn(tokens, 64, 128, generator=random) * sizes).bfloat16()
        weights = torch.randn(tokens, 64, generator=random).bfloat16()
        positions = torch.randint(_POSITIONS, (tokens,), generator=random)
        inputs = (positions, q, _cos_sin(random), weights)
    with (
        mock.patch.object(fused_indexer_q, "has_cutedsl", lambda: False),
        mock.patch.object(current_platform, "is_cpu", lambda: False),
    ):
        stock = fused_indexer_q.fused_indexer_q_rope_quant(*inputs, 0.1, 0.125)
    return [quantize_queries(*inputs, 0.1 * 0.125), stock]


def _cos_sin(random: torch.Generator) -> torch.Tensor:
    angles = 7 * torch.rand(_POSITIONS, 32, generator=random)
    return torch.cat([angles.cos(), angles.sin()], 1)


def _compressor(kind: Any, ratio: int, norm: torch.Tensor, cache: torch.Tensor) -> Any:
    """With only what its last step reads."""
    wide = len(norm) == 512
    layer = object.__new__(kind)
    vars(layer).update(
        head_dim=len(norm),
        rope_head_dim=64,
        compress_ratio=ratio,
        overlap=ratio == 4,
        norm=SimpleNamespace(weight=norm),
        rms_norm_eps=1e-6,
        use_fp4_cache=False,
        k_cache_prefix="keys",
        _static_forward_context={"keys": SimpleNamespace(kv_cache=cache)},
        _use_two_stage_fused_compressor=False,
        _quant_block=64 if wide else 128,
        _token_stride=576 if wide else 128,
        _scale_dim=8 if wide else 4,
    )
    return layer
