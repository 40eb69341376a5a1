# SPDX-License-Identifier: Apache-2.0
"""Offer the tuner each shape of attention heads that the kernels take."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from vllm.config import VllmConfig
from vllm.model_executor.kernels.attention.decode.launch import (
    SIZES,
    Chosen,
    Heads,
    Paged,
)
from vllm.model_executor.kernels.attention.decode.single import Single
from vllm.model_executor.kernels.attention.decode.tiled import Tiled
from vllm.model_executor.kernels.jit.requirements import why_not_kernels
from vllm.model_executor.layers.attention import Attention
from vllm.overlay import reasons
from vllm.overlay.device import Device
from vllm.overlay.paths.decode_attention import ENABLED, PATH
from vllm.overlay.reasons import Checks, predicate, refuse_for, unless
from vllm.overlay.timing import Calls
from vllm.overlay.tunable import Outputs, Speedups, Tunable, by_kind, winner
from vllm.v1.attention.backend import AttentionType

if TYPE_CHECKING:
    from vllm.model_executor.kernels.attention.decode.trial import Trial
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

_MOST_QUERIES = _MOST_GROUP = 16
_FP8_CACHES = "fp8", "fp8_e4m3"
# The keys of the requests that are checked, before their queries.
_CHECKED = (999, 0, 299, 16)
# A graph serves every length, so a batch is timed on short contexts and on a long one,
# which its requests share.
_SHORT, _SHORT_CALLS, _LONG = 1024, 3, 32768


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    """A drafter's layers are among these."""
    layers = config.compilation_config.static_forward_context.values()
    if modules := [each for each in layers if isinstance(each, Attention)]:
        refuse_for(_why_not_engine(config, device))

    def recognise(module: Attention) -> tuple[Heads, "FlashAttentionImpl"]:
        refuse_for(_why_not_layer(module, config))
        return heads_of(_for_text(module), module.dtype), _for_text(module)

    queries = [1, 1 + config.num_speculative_tokens]
    if queries[-1] > _MOST_QUERIES:
        reason = f"a step verifies more than {_MOST_QUERIES - 1} drafts"
        PATH.report(PATH.otherwise, reason, f"{queries.pop()} queries")
    return [
        Attentions(kernels_for(heads, device, count), own, config.device_config.device)
        for heads, own in by_kind(PATH, modules, recognise).items()
        for count in dict.fromkeys(queries)
    ]


def heads_of(layer: "FlashAttentionImpl", dtype: torch.dtype) -> Heads:
    sinks = None if layer.sinks is None else layer.sinks.dtype
    shape = layer.num_heads, layer.num_kv_heads, layer.head_size
    return Heads(dtype, *shape, sinks, layer.kv_cache_dtype in _FP8_CACHES)


def kernels_for(heads: Heads, device: Device, queries: int) -> Paged:
    single = Single(heads, device.sms)
    is_enough = queries == 1 and single.most_tokens
    return single if is_enough else Tiled(heads, device.sms, queries)


class Attentions(Tunable):
    """A size is a number of requests. `Single` beats FlashAttention 3 untimed."""

    kind: Paged

    def __init__(
        self, kind: Paged, layers: list["FlashAttentionImpl"], device: torch.device
    ) -> None:
        self.kind, self.candidates, self.route = kind, [kind], kind.route
        self.layers, self._device = layers, device
        self._by_window = list({each.sliding_window: each for each in layers}.values())
        fitting = [n for n in range(1, 17) if kind.blocks(n * kind.queries, n)]
        self._most = max(fitting)
        if isinstance(kind, Tiled) or layers[0].vllm_flash_attn_version != 3:
            self.sizes = [n for n in fitting if n.bit_count() == 1]

    def backend(self) -> str:
        return str(
            [(n.vllm_flash_attn_version, n.sliding_window) for n in self._by_window]
        )

    def outputs(self) -> Iterator[Outputs]:
        lengths = [keys + self.kind.queries for keys in _CHECKED[: self._most]]
        for layer in self._by_window:
            both = []
            for kernels in (None, self.kind):
                trial = self._trial(layer, lengths)
                both.append(run_with(kernels, trial).flatten(1))
            yield Outputs(trial.expected().flatten(1), both[0], both[1:])

    def arms(self, size: int) -> list[Calls]:
        """A small kernel precedes each call, in place of RoPE."""

        def spaced(kernels: Paged | None, trial: "Trial") -> None:
            trial.key.neg_()
            run_with(kernels, trial)

        trials = [
            self._trial(layer, [length] * size).as_in_a_graph()
            for layer in self._by_window
            for length in (*[_SHORT] * _SHORT_CALLS, _LONG // size)
        ]
        return [
            [partial(spaced, kernels, trial) for trial in trials]
            for kernels in (None, self.kind)
        ]

    def attach(self, member: object, speedups: Speedups | None) -> str | None:
        """It serves every batch up to the first that it does not win."""
        most = 0 if speedups is None else self._most
        if speedups:
            wins = itertools.takewhile(
                lambda n: winner(speedups[n]) is not None, speedups
            )
            most = max(wins, default=0)
        for layer in self.layers:
            chosen = layer.decode_attention or Chosen({})
            served = {
                k: n for k, n in (chosen.most_requests | {self.kind: most}).items() if n
            }
            layer.decode_attention = Chosen(served) if served else None
        return f"up to {most} requests" if most else None

    def _trial(self, layer: "FlashAttentionImpl", lengths: Sequence[int]) -> "Trial":
        from vllm.model_executor.kernels.attention.decode.trial import Trial

        queries = [self.kind.queries] * len(lengths)
        return Trial.make(layer, self.kind.shape.dtype, self._device, lengths, queries)


def run_with(kernels: Paged | None, trial: "Trial") -> torch.Tensor:
    """On these kernels or on stock, whatever the layer has attached."""
    layer, attached = trial.layer, trial.layer.decode_attention
    layer.decode_attention = kernels and Chosen({kernels: len(trial.batch.seq_lens)})
    try:
        return trial.run()
    finally:
        layer.decode_attention = attached


def _for_text(module: Attention) -> Any:
    """vLLM pairs two backends where images attend in both directions."""
    return getattr(module.impl, "causal_impl", module.impl)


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
def _why_not_layer(module: Attention, config: VllmConfig) -> Checks:
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    yield module.dtype not in (torch.bfloat16, torch.float16), reasons.NOT_16_BIT
    yield (
        module.kv_cache_torch_dtype != module.dtype
        and module.kv_cache_dtype not in _FP8_CACHES,
        f"the KV cache is {module.kv_cache_dtype}",
        reasons.use_unquantized_cache(module.dtype),
    )
    layer = _for_text(module)
    advice = config.attention_config.backend and reasons.USE_DEFAULT_ATTENTION
    yield (
        type(layer) is not FlashAttentionImpl,
        reasons.Reason(f"vLLM chose {type(layer).__name__}", advice),
    )
    yield (
        layer.vllm_flash_attn_version not in (3, 4),
        f"vLLM chose FlashAttention {layer.vllm_flash_attn_version}",
    )
    yield layer.attn_type != AttentionType.DECODER, "the layer is not a decoder's"
    yield layer.kv_sharing_target_layer_name, "the layer reads another's cache"
    yield layer.alibi_slopes is not None, "the layer has ALiBi"
    yield layer.logits_soft_cap, "the layer caps its scores"
    yield (
        layer.head_size not in SIZES or module.head_size_v != layer.head_size,
        "the size of a head is not 64, 128 or 256",
    )
    yield (
        layer.num_queries_per_kv > _MOST_GROUP,
        f"more than {_MOST_GROUP} heads share a KV head",
    )
