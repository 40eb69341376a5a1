# SPDX-License-Identifier: Apache-2.0
"""Give each attention layer its kernels, if it can take them and they are right."""

from collections import defaultdict

import torch

from vllm.model_executor.kernels.attention.single_query.launch import (
    MOST_GROUP,
    SIZES,
    Kernels,
)
from vllm.model_executor.kernels.attention.single_query.trial import Trial
from vllm.model_executor.kernels.gemv.requirements import (
    ERROR_RATIO,
    ROUNDING,
    STOCK_ERROR,
)
from vllm.model_executor.layers.attention import Attention
from vllm.overlay.fast_path import Checks, predicate
from vllm.overlay.measured import on_any_rank
from vllm.overlay.paths import uncounted
from vllm.overlay.paths.decode_attention import PATH
from vllm.utils.platform_utils import num_compute_units
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

_LENGTHS = (1000, 1, 300, 17)


def attach(modules: list[Attention], device: torch.device) -> None:
    kinds, own = find_kinds(modules), None
    for kernels, layers in kinds.items():
        try:
            with uncounted():
                own = own or _why_not_accurate(kernels, layers, device)
        # Such as no NVRTC. The layers work without these kernels.
        except Exception as error:
            own = f"its trial failed ({type(error).__name__}: {error})"
    failure = on_any_rank(own)
    for kernels, layers in kinds.items():
        for layer in layers:
            layer.single_query = None if failure else kernels
        if failure:
            PATH.log(f"{PATH.title} for {kernels}: stock", failure, warn=True)
        else:
            report(kernels)


def report(kernels: Kernels) -> None:
    PATH.report(f"up to {kernels.most_tokens} requests", of=kernels, route="attend")


def find_kinds(modules: list[Attention]) -> dict[Kernels, list[FlashAttentionImpl]]:
    kinds = defaultdict(list)
    for module in modules:
        if reason := _why_not_layer(module):
            PATH.report("stock", reason)
        else:
            kinds[kernels_for(module.impl, module.dtype)].append(module.impl)
    return dict(kinds)


def kernels_for(
    layer: FlashAttentionImpl, dtype: torch.dtype, sms: int | None = None
) -> Kernels:
    sinks = None if layer.sinks is None else layer.sinks.dtype
    shape = layer.num_heads, layer.num_kv_heads, layer.head_size
    return Kernels(dtype, *shape, sinks, sms or num_compute_units())


@predicate
def _why_not_layer(module: Attention) -> Checks:
    yield module.dtype not in (torch.bfloat16, torch.float16), "the dtype is not 16-bit"
    yield (
        module.kv_cache_torch_dtype != module.dtype,
        f"the KV cache is {module.kv_cache_dtype}",
    )
    layer = module.impl
    yield type(layer) is not FlashAttentionImpl, f"vLLM chose {type(layer).__name__}"
    yield layer.vllm_flash_attn_version != 3, "FlashAttention's version is not 3"
    yield layer.attn_type != AttentionType.DECODER, "the layer is not a decoder's"
    yield layer.kv_sharing_target_layer_name, "the layer reads another's cache"
    yield layer.alibi_slopes is not None, "the layer has ALiBi"
    yield layer.logits_soft_cap, "the layer caps its scores"
    yield (
        layer.head_size not in SIZES or module.head_size_v != layer.head_size,
        "the size of a head is not 64, 128 or 256",
    )
    yield (
        layer.num_queries_per_kv > MOST_GROUP,
        f"more than {MOST_GROUP} heads share a KV head",
    )
    yield not kernels_for(layer, module.dtype).most_tokens, "it has too many KV heads"


@predicate
def _why_not_accurate(
    kernels: Kernels, layers: list[FlashAttentionImpl], device: torch.device
) -> Checks:
    """This also loads the kernels before any graph does."""
    for layer in {each.sliding_window: each for each in layers}.values():
        errors = []
        for chosen in (None, kernels):
            layer.single_query, lengths = chosen, _LENGTHS[: kernels.most_tokens]
            trial = Trial.make(layer, kernels.dtype, device, lengths)
            with torch.inference_mode():
                errors.append(trial.error(trial.run()))
        stock, ours = errors
        yield not stock <= STOCK_ERROR, "vLLM's kernel computes something else"
        yield (
            not ours <= ERROR_RATIO * stock + ROUNDING,
            "it is further from FP32 than vLLM's kernel",
        )
