# SPDX-License-Identifier: Apache-2.0
"""The compressor's last step, which pools saved states into one cached key."""

from typing import Any

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.launch import Launch
from vllm.models.deepseek_v4.compressor import CompressorMetadata, DeepseekCompressor
from vllm.models.deepseek_v4.nvidia.portable.quantize import (
    ROPE_DIM,
    power_of_two,
    quantize,
    rotate,
)
from vllm.models.deepseek_v4.nvidia.portable.warmup import warm_up
from vllm.triton_utils import tl, triton

_TILE = tl.constexpr(8)
_GROUP = tl.constexpr(64)


class PortableCompressor(DeepseekCompressor):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        warm_up.register_warmup(_compile, self.head_dim, self.compress_ratio)

    def _compress_norm_rope_store(
        self,
        state_metadata: CompressorMetadata,
        state_cache: torch.Tensor,
        state_width: int,
        positions: torch.Tensor,
        rotary_emb: Any,
        attn_metadata: dict[str, Any],
        pdl_kwargs: dict[str, Any],
    ) -> None:
        cache = self._static_forward_context[self.k_cache_prefix].kv_cache
        table = state_metadata.block_table
        launch_for(self.head_dim, self.compress_ratio)(
            (len(state_metadata.slot_mapping),),
            state_cache,
            self.norm.weight,
            rotary_emb.cos_sin_cache,
            cache,
            positions,
            state_metadata.slot_mapping,
            attn_metadata[self.k_cache_prefix].slot_mapping,
            state_metadata.token_to_req_indices,
            table,
            state_cache.stride(0),
            cache.stride(0),
            table.stride(0),
            state_metadata.block_size,
            cache.shape[1],
            self.rms_norm_eps,
        )


def launch_for(dim: int, ratio: int) -> Launch:
    return Launch(portable_compress, {"DIM": dim, "RATIO": ratio})


def _compile(dim: int, ratio: int) -> None:
    values = (torch.float32, torch.bfloat16, torch.float32, torch.uint8)
    indices = (*[torch.int64] * 3, torch.int32, torch.int32)
    launch_for(dim, ratio).compile(*values, *indices, 16, 16, 0, 0, 0, 1.0)


@triton.jit(
    do_not_specialize=["table_stride", "state_page", "cache_page"],
    do_not_specialize_on_alignment=[
        "positions_ptr",
        "state_slots_ptr",
        "cache_slots_ptr",
        "requests_ptr",
        "table_ptr",
    ],
)
def portable_compress(
    states_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    state_slots_ptr: tl.tensor,
    cache_slots_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    table_ptr: tl.tensor,
    state_stride: tl.tensor,
    cache_stride: tl.tensor,
    table_stride: tl.tensor,
    state_page: tl.tensor,
    cache_page: tl.tensor,
    epsilon: tl.tensor,
    DIM: tl.constexpr,
    RATIO: tl.constexpr,
) -> None:
    """A token that ends a run of RATIO tokens writes that run's key."""
    token = tl.program_id(0)
    position = tl.load(positions_ptr + token)
    slot = tl.load(cache_slots_ptr + token)
    saved = tl.load(state_slots_ptr + token) >= 0
    if saved & (slot >= 0) & (position % RATIO == RATIO - 1):
        table_ptr += tl.load(requests_ptr + token).to(tl.int64) * table_stride
        key = _pool(
            states_ptr, table_ptr, state_stride, state_page, position, DIM, RATIO
        )
        key *= tl.rsqrt(tl.sum(key * key) / DIM + epsilon)
        key *= tl.load(norm_ptr + tl.arange(0, DIM))
        rotated = rotate(key[None, :], cos_sin_ptr, position + 1 - RATIO)
        page_ptr = cache_ptr + slot // cache_page * cache_stride
        if DIM == 128:
            _store_index_key(page_ptr, rotated, slot % cache_page, cache_page)
        else:
            _store_record(page_ptr, rotated, slot % cache_page, cache_page)


@triton.jit
def _pool(
    states_ptr: tl.tensor,
    table_ptr: tl.tensor,
    stride: tl.tensor,
    page: tl.tensor,
    last: tl.tensor,
    DIM: tl.constexpr,
    RATIO: tl.constexpr,
) -> tl.tensor:
    """In each dimension, the tokens' values averaged by the softmax of their gates.

    A state has values, then gates. In a C4 layer each comes in two halves: the first
    goes to the next run's key, and the second to that of the token's own run.
    """
    RUNS: tl.constexpr = 2 if RATIO == 4 else 1
    top = tl.full((DIM,), float("-inf"), tl.float32)
    total, weight = tl.zeros((DIM,), tl.float32), tl.zeros((DIM,), tl.float32)
    for first in range(0, RUNS * RATIO, _TILE):
        rows = first + tl.arange(0, _TILE)[:, None]
        tokens = last + 1 - RUNS * RATIO + rows
        blocks = tl.load(table_ptr + tokens // page, tokens >= 0, 0).to(tl.int64)
        columns = (tokens % page * 2 * RUNS + rows // RATIO) * DIM + tl.arange(0, DIM)
        values_ptr = states_ptr + blocks * stride + columns
        gates = tl.load(values_ptr + RUNS * DIM, tokens >= 0, float("-inf"))
        higher = tl.maximum(top, tl.max(gates, 0))
        decay, shares = tl.exp(top - higher), tl.exp(gates - higher[None, :])
        values = tl.load(values_ptr, tokens >= 0, 0.0)
        total = total * decay + tl.sum(shares * values, 0)
        weight = weight * decay + tl.sum(shares, 0)
        top = higher
    return total / weight


@triton.jit
def _store_index_key(
    page_ptr: tl.tensor, key: tl.tensor, row: tl.tensor, rows: tl.tensor
) -> None:
    """A page has its keys' E4M3 values, and then an FP32 scale for each."""
    DIM: tl.constexpr = key.shape[1]
    codes, exponent = quantize(key)
    tl.store(page_ptr + row * DIM + tl.arange(0, DIM)[None, :], codes)
    scales_ptr = (page_ptr + rows * DIM).to(tl.pointer_type(tl.float32))
    tl.store(scales_ptr + row + tl.arange(0, 1), power_of_two(exponent))


@triton.jit
def _store_record(
    page_ptr: tl.tensor, key: tl.tensor, row: tl.tensor, rows: tl.tensor
) -> None:
    """A key has seven groups in E4M3 and its rotated one in BF16.

    The page ends with eight bytes for each key: its groups' exponents, and a zero.
    """
    GROUPS: tl.constexpr = key.shape[1] // _GROUP
    PLAIN: tl.constexpr = key.shape[1] - ROPE_DIM
    BYTES: tl.constexpr = PLAIN + 2 * ROPE_DIM
    key = tl.reshape(key, (GROUPS, _GROUP))
    codes, exponents = quantize(key)
    groups = tl.arange(0, GROUPS)
    dims = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    tl.store(page_ptr + row * BYTES + dims, codes, dims < PLAIN)
    rotated_ptr = (page_ptr + row * BYTES + PLAIN).to(tl.pointer_type(tl.bfloat16))
    tl.store(rotated_ptr + (dims - PLAIN), key, dims >= PLAIN)
    exponents = tl.where(groups < GROUPS - 1, exponents, 0)
    tl.store(page_ptr + rows * BYTES + row * GROUPS + groups, exponents)
