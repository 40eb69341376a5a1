# SPDX-License-Identifier: Apache-2.0
"""Triton helpers that rotate keys and queries, and round them to E4M3.

Before sm_89 there is no instruction for that, and Triton refuses the type.
"""

from typing import Any

from vllm.triton_utils import tl, triton

ROPE_DIM = tl.constexpr(64)


@triton.jit
def rotate(
    rows: tl.tensor,
    cos_sin_ptr: tl.tensor,
    position: tl.tensor,
    BACK: tl.constexpr = False,
) -> tl.tensor:
    """Apply or undo RoPE on the last pairs of each FP32 row, and round it to BF16."""
    PAIRS: tl.constexpr = rows.shape[1] // 2
    pairs = tl.arange(0, PAIRS)[None, :] - (PAIRS - ROPE_DIM // 2)
    angles_ptr = cos_sin_ptr + position * ROPE_DIM + pairs
    cos = tl.load(angles_ptr, pairs >= 0, 1.0)
    sin = tl.load(angles_ptr + ROPE_DIM // 2, pairs >= 0, 0.0)
    if BACK:
        sin = -sin
    even, odd = tl.split(tl.reshape(rows, (rows.shape[0], PAIRS, 2)))
    turned = tl.join(even * cos - odd * sin, odd * cos + even * sin)
    return tl.reshape(turned, rows.shape).to(tl.bfloat16).to(tl.float32)


@triton.jit
def quantize(rows: tl.tensor) -> "Any":
    """Each row's E4M3 bytes, and the biased exponent of its power-of-two scale."""
    largest = tl.maximum(tl.max(tl.abs(rows), 1), 1e-4).to(tl.int32, bitcast=True)
    # 448 is 1.75 * 2^8. A larger mantissa carries into the exponent.
    exponents = ((largest + 0x1FFFFF) >> 23) - 8
    return to_e4m3(rows * power_of_two(254 - exponents)[:, None]), exponents


@triton.jit
def power_of_two(biased_exponents: tl.tensor) -> tl.tensor:
    return (biased_exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    """The byte of the nearest E4M3 value, and of the even one on a tie."""
    size = tl.minimum(tl.abs(values), 448.0)
    # A sum with 2^20 times the binade keeps three bits of the mantissa.
    binade = tl.maximum(size, 0.015625).to(tl.int32, bitcast=True) >> 23
    large = power_of_two(binade + 20)
    rounded = size + large - large
    # FP16 has those fields seven bits further up, with a bias that is 8 higher.
    fields = (rounded * 0.00390625).to(tl.float16).to(tl.int16, bitcast=True) >> 7
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (fields | sign).to(tl.uint8)
