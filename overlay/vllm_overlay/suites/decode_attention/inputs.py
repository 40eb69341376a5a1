# SPDX-License-Identifier: Apache-2.0
"""vLLM's attention backend for one layer, with the kernels attached and no engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.attention.decode import tuning
from vllm.model_executor.kernels.attention.decode.launch import MOST_REQUESTS, Chosen
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl
from vllm_overlay.harness.cpu_cuda import kernels_on

# Rounding the weights and the output to BF16 gives 0.003.
TOLERANCE = 0.005


class Heads(NamedTuple):
    for_queries: int
    for_keys: int
    size: int
    window: int | None = None
    has_sinks: bool = False
    is_fp8: bool = False
    has_wide_queries: bool = False


@contextmanager
def attention_layer(
    heads: Heads,
    dtype: torch.dtype,
    device: str,
    sms: int | None = None,
    queries: int = 1,
    crowds: bool = False,
) -> Iterator[FlashAttentionImpl]:
    """With fewer `sms` than the card has, the CPU runs fewer blocks."""
    sinks = None
    if heads.has_sinks:
        sinks = torch.linspace(-2, 6, heads.for_queries, dtype=dtype, device=device)
    shape = heads.for_queries, heads.size, heads.size**-0.5, heads.for_keys
    layer = FlashAttentionImpl(*shape, None, heads.window, "auto")
    layer.sinks, layer.vllm_flash_attn_version = sinks, 3
    if heads.is_fp8:  # On Hopper, vLLM then prefers FlashAttention 4.
        layer.kv_cache_dtype, layer.vllm_flash_attn_version = "fp8", 4
        layer.supports_quant_query_input = not heads.has_wide_queries
    with kernels_on(device) as card:
        card = replace(card, sms=sms or card.sms)
        kernels = tuning.kernels_for(tuning.heads_of(layer, dtype), card, queries)
        every = [kernels]
        if crowds and isinstance(kernels, tuning.Single):
            every += tuning.for_crowds(kernels)
        layer.decode_attention = Chosen(dict.fromkeys(every, MOST_REQUESTS))
        yield layer
