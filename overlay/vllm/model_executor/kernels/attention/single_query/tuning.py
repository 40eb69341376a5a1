# SPDX-License-Identifier: Apache-2.0
"""Offer the tuner each shape of attention heads that the kernels take."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from vllm.config import VllmConfig
from vllm.model_executor.kernels.attention.single_query.launch import (
    MOST_GROUP,
    SIZES,
    SingleQuery,
)
from vllm.model_executor.kernels.jit.requirements import why_not_kernels
from vllm.model_executor.layers.attention import Attention
from vllm.overlay import reasons
from vllm.overlay.device import Device
from vllm.overlay.paths.decode_attention import ENABLED, PATH
from vllm.overlay.reasons import Checks, predicate, refuse_for, unless
from vllm.overlay.tunable import Outputs, Speedups, Tunable, by_kind
from vllm.v1.attention.backend import AttentionType

if TYPE_CHECKING:
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

_LENGTHS = (1000, 1, 300, 17)


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    """A drafter's layers are among these."""
    layers = config.compilation_config.static_forward_context.values()
    if modules := [each for each in layers if isinstance(each, Attention)]:
        refuse_for(_why_not_engine(config, device))

    def recognise(module: Attention) -> tuple[SingleQuery, "FlashAttentionImpl"]:
        refuse_for(_why_not_layer(module, config, device))
        return kernels_for(module.impl, module.dtype, device), module.impl

    kinds = by_kind(PATH, modules, recognise)
    return [Attentions(*each, config.device_config.device) for each in kinds.items()]


class Attentions(Tunable):
    kind: SingleQuery
    route = "attend"

    def __init__(
        self,
        kind: SingleQuery,
        layers: list["FlashAttentionImpl"],
        device: torch.device,
    ) -> None:
        self.kind, self.candidates = kind, [kind]
        self.layers, self._device = layers, device

    def outputs(self) -> Iterator[Outputs]:
        from vllm.model_executor.kernels.attention.single_query.trial import Trial

        lengths = _LENGTHS[: self.kind.most_tokens]
        for layer in {each.sliding_window: each for each in self.layers}.values():
            both = []
            for kernels in (None, self.kind):
                layer.single_query = kernels
                trial = Trial.make(layer, self.kind.dtype, self._device, lengths)
                both.append(trial.run().flatten(1))
            yield Outputs(trial.expected().flatten(1), both[0], both[1:])

    def attach(self, member: object, speedups: Speedups | None) -> str | None:
        kernels = None if speedups is None else self.kind
        for layer in self.layers:
            layer.single_query = kernels
        return f"up to {kernels.most_tokens} requests" if kernels else None


def kernels_for(
    layer: "FlashAttentionImpl", dtype: torch.dtype, device: Device
) -> SingleQuery:
    sinks = None if layer.sinks is None else layer.sinks.dtype
    shape = layer.num_heads, layer.num_kv_heads, layer.head_size
    return SingleQuery(dtype, *shape, sinks, device.sms)


@predicate
def _why_not_engine(config: VllmConfig, device: Device) -> Checks:
    yield ENABLED.read() != "1", reasons.setting(ENABLED.name, 0)
    yield unless(why_not_kernels(config, device))
    yield (
        config.parallel_config.decode_context_parallel_size > 1
        or config.parallel_config.prefill_context_parallel_size > 1,
        "context parallelism is enabled",
        reasons.use_tensor_parallelism("context"),
    )


@predicate
def _why_not_layer(module: Attention, config: VllmConfig, device: Device) -> Checks:
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    yield module.dtype not in (torch.bfloat16, torch.float16), reasons.NOT_16_BIT
    yield (
        module.kv_cache_torch_dtype != module.dtype,
        f"the KV cache is {module.kv_cache_dtype}",
        reasons.use_unquantized_cache(module.dtype),
    )
    layer = module.impl
    advice = config.attention_config.backend and reasons.USE_DEFAULT_ATTENTION
    yield (
        type(layer) is not FlashAttentionImpl,
        reasons.Reason(f"vLLM chose {type(layer).__name__}", advice),
    )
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
    yield (
        not kernels_for(layer, module.dtype, device).most_tokens,
        "it has too many KV heads",
    )
