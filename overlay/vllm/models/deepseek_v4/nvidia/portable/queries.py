# SPDX-License-Identifier: Apache-2.0
"""The indexer's queries: rotated, and in E4M3 with each scale in its head's weight."""

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.launch import Launch
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import (
    HEAD_DIM,
    HEADS,
)
from vllm.models.deepseek_v4.nvidia.portable.quantize import (
    power_of_two,
    quantize,
    rotate,
)
from vllm.triton_utils import tl, triton

_HEADS_AT_ONCE = 16


def quantize_queries(
    positions: torch.Tensor,
    queries: torch.Tensor,
    cos_sin: torch.Tensor,
    weights: torch.Tensor,
    factor: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    queries, weights = queries.contiguous(), weights.contiguous()
    codes = torch.empty_like(queries, dtype=torch.uint8)
    scaled = torch.empty_like(weights, dtype=torch.float32)
    _LAUNCH(
        (len(positions) * queries.shape[1] // _HEADS_AT_ONCE,),
        *(codes, scaled, queries, weights, cos_sin, positions, factor),
    )
    return codes.view(torch.float8_e4m3fn), scaled


def compile_queries() -> None:
    inputs = (torch.bfloat16, torch.bfloat16, torch.float32, torch.int64)
    _LAUNCH.compile(torch.uint8, torch.float32, *inputs, 1.0)


@triton.jit(do_not_specialize_on_alignment=["positions_ptr"])
def portable_quantize_queries(
    codes_ptr: tl.tensor,
    scaled_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    factor: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * COUNT
    heads = first + tl.arange(0, COUNT)
    offsets = heads[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    queries = tl.load(queries_ptr + offsets).to(tl.float32)
    position = tl.load(positions_ptr + first // HEADS)
    codes, exponents = quantize(rotate(queries, cos_sin_ptr, position))
    tl.store(codes_ptr + offsets, codes)
    weights = tl.load(weights_ptr + heads).to(tl.float32)
    tl.store(scaled_ptr + heads, weights * power_of_two(exponents) * factor)


_LAUNCH = Launch(portable_quantize_queries, {"COUNT": _HEADS_AT_ONCE})
