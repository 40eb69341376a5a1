# SPDX-License-Identifier: Apache-2.0
"""Triton kernels that widen the cache's keys to BF16, and attend to those.

A page has each key's 448 E4M3 values and 64 BF16 ones, and then eight bytes a key
with an exponent for each 64 values.
"""

from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import load_e4m3
from vllm.models.deepseek_v4.nvidia.portable.quantize import (
    ROPE_DIM,
    power_of_two,
    rotate,
)
from vllm.triton_utils import tl, triton

DIM = tl.constexpr(512)
WIDENED_KEYS = tl.constexpr(8)
_GROUP, _GROUPS = tl.constexpr(64), tl.constexpr(8)
_CODES, _KEY_BYTES = tl.constexpr(448), tl.constexpr(576)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(
    do_not_specialize=["page_keys", "count"],
    do_not_specialize_on_alignment=["table_ptr", "length_ptr"],
)
def portable_widen_keys(
    out_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    length_ptr: tl.tensor,
    block_stride: tl.tensor,
    page_keys: tl.tensor,
    count: tl.tensor,
    LAST: tl.constexpr,
) -> None:
    """Copy a request's first `count` keys, or its last, padded with key 0."""
    rows = tl.program_id(0) * WIDENED_KEYS + tl.arange(0, WIDENED_KEYS)[:, None, None]
    keys = tl.minimum(rows, count - 1)
    if LAST:
        keys = tl.maximum(keys + tl.load(length_ptr) - count, 0)
    blocks = tl.load(table_ptr + keys // page_keys).to(tl.int64)
    pages_ptr = cache_ptr + blocks * block_stride
    keys_ptr = pages_ptr + keys % page_keys * _KEY_BYTES
    exponents_ptr = pages_ptr + page_keys * _KEY_BYTES + keys % page_keys * _GROUPS
    groups = tl.arange(0, _GROUPS)[None, :, None]
    dims = groups * _GROUP + tl.arange(0, _GROUP)[None, None, :]
    scales = power_of_two(tl.load(exponents_ptr + groups).to(tl.int32))
    values = load_e4m3(keys_ptr + dims).to(tl.float32) * scales
    tl.store(out_ptr + rows * DIM + dims, values, (rows < count) & (dims < _CODES))
    rope = tl.arange(0, ROPE_DIM)[None, None, :]
    rotated = tl.load((keys_ptr + _CODES).to(tl.pointer_type(tl.bfloat16)) + rope)
    tl.store(out_ptr + rows * DIM + _CODES + rope, rotated, rows < count)


@triton.jit(
    do_not_specialize=["tokens"],
    do_not_specialize_on_alignment=[
        "length_ptr",
        "window_lengths_ptr",
        "positions_ptr",
    ],
)
def portable_attend(
    out_ptr: tl.tensor,
    q_ptr: tl.tensor,
    keys_ptr: tl.tensor,  # Which are also the values.
    selected_ptr: tl.tensor,
    sink_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    length_ptr: tl.tensor,
    window_lengths_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_stride: tl.tensor,
    q_stride: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    TOGETHER: tl.constexpr,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """An online softmax for some heads of one token: its window, and then the rest."""
    PARTS: tl.constexpr = (HEADS + TOGETHER - 1) // TOGETHER
    token = tl.program_id(0) // PARTS
    heads = tl.program_id(0) % PARTS * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    dims = tl.arange(0, DIM)[None, :]
    q_ptr += token.to(tl.int64) * q_stride
    q = tl.load(q_ptr + tl.minimum(heads, HEADS - 1) * DIM + dims)
    window = tl.load(window_lengths_ptr + token)
    earlier = (tl.load(length_ptr) - tokens + token + 1) // RATIO if RATIO > 1 else 0
    end = WINDOW + (tl.minimum(earlier, TOP_K) if TOP_K else earlier)

    # The sink is a key with a fixed logit and no value.
    top = tl.maximum(tl.load(sink_ptr + heads, heads < HEADS, 0.0) * _LOG2_E, -1e30)
    total = tl.full((TOGETHER, 1), 1.0, tl.float32)
    sums = tl.zeros((TOGETHER, DIM), tl.float32)
    for start in range(0, end, KEYS):
        places = start + tl.arange(0, KEYS)
        compressed = (places >= WINDOW) & (places < end)
        ids = tl.where(compressed, places - WINDOW, -1)
        if TOP_K:
            ids = tl.load(selected_ptr + token * TOP_K + ids, compressed, -1)
        present = (places < window) | ((ids >= 0) & (ids < earlier))
        rows = WINDOW - 1 + tl.where(places < WINDOW, token - places, tokens + ids)
        keys = tl.load(keys_ptr + rows[:, None] * DIM + dims, present[:, None], 0.0)
        logits = tl.dot(q, tl.trans(keys)) * (scale * _LOG2_E)
        logits = tl.where(present[None, :], logits, float("-inf"))
        higher = tl.maximum(top, tl.max(logits, 1, keep_dims=True))
        decay, shares = tl.exp2(top - higher), tl.exp2(logits - higher)
        total = total * decay + tl.sum(shares, 1, keep_dims=True)
        sums = tl.dot(shares.to(tl.bfloat16), keys, sums * decay)
        top = higher

    position = tl.load(positions_ptr + token)
    result = rotate(sums * (1 / total), cos_sin_ptr, position, BACK=True)
    out_ptr += token.to(tl.int64) * out_stride
    tl.store(out_ptr + heads * DIM + dims, result, heads < HEADS)
