# SPDX-License-Identifier: Apache-2.0
"""Offer the tuner each shape of attention heads that the kernels take."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from vllm.overlay.device import OTHER_GPUS, Device
from vllm.overlay.paths.decode_attention import ENABLED, PATH
from vllm.overlay.reasons import Checks, predicate, refuse_for, unless
from vllm.overlay.timing import MIN_SPEEDUP, Calls
from vllm.overlay.tunable import Outputs, Speedups, Tunable, by_kind, checked
from vllm.overlay.watch import full_name
from vllm.v1.attention.backend import AttentionType

if TYPE_CHECKING:
    from vllm.model_executor.kernels.attention.decode.batch import Backend
    from vllm.model_executor.kernels.attention.decode.trial import Trial

_MOST_QUERIES = _MOST_GROUP = 16
_FP8_CACHES = "fp8", "fp8_e4m3"
# The keys of the requests that are checked, before their queries.
_CHECKED = (999, 0, 299, 16)
# A graph serves every length. So a batch has to win on short contexts, and to keep up
# on the longest that the engine takes, as far as these keys go round.
_SHORT, _ALL_KEYS, _KEEPS_UP = 1024, 65536, 0.97
_CALLS = 3
# By name, since importing it takes seconds.
_FLASHINFER = "vllm.v1.attention.backends.flashinfer.FlashInferImpl"


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    """A drafter's layers are among these."""
    layers = config.compilation_config.static_forward_context.values()
    if modules := [each for each in layers if isinstance(each, Attention)]:
        refuse_for(_why_not_engine(config, device))

    def recognise(module: Attention) -> tuple[tuple[Heads, Any], "Backend"]:
        refuse_for(_why_not_layer(module, config, device))
        layer = _for_text(module)
        return (heads_of(layer, module.dtype), layer.sliding_window), layer

    queries = [1, 1 + config.num_speculative_tokens]
    if queries[-1] > _MOST_QUERIES:
        reason = f"a step verifies more than {_MOST_QUERIES - 1} drafts"
        PATH.report(PATH.otherwise, reason, f"{queries.pop()} queries")
    where, longest = config.device_config.device, config.model_config.max_model_len
    most_requests = config.scheduler_config.max_num_seqs
    found: list[Tunable] = []
    for (heads, _), own in by_kind(PATH, modules, recognise).items():
        every = [kernels_for(heads, device, count) for count in dict.fromkeys(queries)]
        if isinstance(few := every[0], Single) and few.most_tokens < most_requests:
            every += for_crowds(few)
        for kernels in every:
            if kernels.shared_bytes <= device.shared_bytes:
                found.append(Attentions(kernels, own, where, longest))
            else:
                reason = "the GPU has too little shared memory"
                PATH.report(PATH.otherwise, reason, kernels)
    return found


def heads_of(layer: "Backend", dtype: torch.dtype) -> Heads:
    sinks = None if layer.sinks is None else layer.sinks.dtype
    shape = layer.num_heads, layer.num_kv_heads, layer.head_size
    is_fp8 = layer.kv_cache_dtype in _FP8_CACHES
    has_wide_queries = is_fp8 and not layer.supports_quant_query_input
    return Heads(dtype, *shape, sinks, is_fp8, has_wide_queries)


def kernels_for(heads: Heads, device: Device, queries: int) -> Paged:
    single = Single(heads, device.sms, saves_registers=device.is_hopper)
    is_enough = queries == 1 and single.most_tokens
    return (
        single if is_enough else Tiled(heads, device.sms, queries, device.shared_bytes)
    )


def for_crowds(few: Single) -> list[Single]:
    """The kernels for the next larger batches, if a size that is timed fits them."""
    crowd = replace(few, is_for_crowds=True)
    return [crowd] if any(crowd.blocks(1 << n, 1 << n) for n in range(5)) else []


@dataclass(frozen=True)
class Kind:
    kernels: Paged
    # The keys that a query sees before its own, or -1 for all.
    window: int

    def __str__(self) -> str:
        return f"{self.kernels}{', in a sliding window' * (self.window >= 0)}"


class Attentions(Tunable):
    """A size is requests and their keys. `Single` on a few beats version 3 untimed."""

    kind: Kind

    def __init__(
        self,
        kernels: Paged,
        layers: list["Backend"],
        device: torch.device,
        longest: int = _ALL_KEYS,
    ) -> None:
        self.kind = Kind(kernels, layers[0].sliding_window[0])
        self.candidates, self.route = [kernels], kernels.route
        self.layers, self._device = layers, device
        fitting = [n for n in range(1, 17) if kernels.blocks(n * kernels.queries, n)]
        self._fitting, self._most = fitting, max(fitting)
        is_few = isinstance(kernels, Single) and not kernels.is_for_crowds
        if not is_few or self.backend() != "FlashAttention 3":
            self.sizes = [
                (n, keys)
                for n in fitting
                if n.bit_count() == 1
                for keys in sorted({_SHORT, max(_SHORT, min(longest, _ALL_KEYS // n))})
            ]

    def backend(self) -> str:
        if _is_flashinfer(self.layers[0]):
            return "FlashInfer"
        version = getattr(self.layers[0], "vllm_flash_attn_version", None)
        return f"FlashAttention {version}" if version else "Triton"

    def outputs(self) -> Iterator[Outputs]:
        keys = [
            _CHECKED[n % len(_CHECKED)] + self.kind.kernels.queries
            for n in range(self._most)
        ]
        for requests in checked(self._fitting, [max(len(_CHECKED), self._fitting[0])]):
            both = []
            for kernels in (None, self.kind.kernels):
                trial = self._trial(keys[:requests])
                both.append(run_with(kernels, trial).flatten(1))
            yield Outputs(trial.expected().flatten(1), both[0], both[1:])

    def arms(self, size: tuple[int, int]) -> list[Calls]:
        """A small kernel precedes each call, in place of RoPE."""
        from vllm.model_executor.kernels.attention.decode.stock import as_in_a_graph

        def spaced(kernels: Paged | None, trial: "Trial") -> None:
            trial.key.neg_()
            run_with(kernels, trial)

        requests, keys = size
        count = _CALLS if keys == _SHORT else 1
        trials = [as_in_a_graph(self._trial([keys] * requests)) for _ in range(count)]
        return [
            [partial(spaced, kernels, trial) for trial in trials]
            for kernels in (None, self.kind.kernels)
        ]

    def attach(self, member: object, speedups: Speedups | None) -> str | None:
        """It serves every batch up to the first that falls short."""
        most = 0 if speedups is None else self._most
        if speedups:
            lost = (
                requests
                for (requests, keys), (speedup,) in speedups.items()
                if speedup < (MIN_SPEEDUP if keys == _SHORT else _KEEPS_UP)
            )
            first = min(lost, default=math.inf)
            most = max((n for n, _ in speedups if n < first), default=0)
        for layer in self.layers:
            chosen = layer.decode_attention or Chosen({})
            limits = chosen.most_requests | {self.kind.kernels: most}
            served = {kernels: n for kernels, n in limits.items() if n}
            layer.decode_attention = Chosen(served) if served else None
        return f"up to {most} requests" if most else None

    def _trial(self, lengths: Sequence[int]) -> "Trial":
        from vllm.model_executor.kernels.attention.decode import stock
        from vllm.model_executor.kernels.attention.decode.trial import Trial

        kernels, layer = self.kind.kernels, self.layers[0]
        queries = [kernels.queries] * len(lengths)
        make = partial(
            Trial.make, layer, kernels.shape.dtype, self._device, lengths, queries
        )
        if _is_flashinfer(layer):
            page_size = stock.flashinfers_page_size(layer)
            return stock.as_flashinfer_needs_it(make(page_size))
        return make()


def run_with(kernels: Paged | None, trial: "Trial") -> torch.Tensor:
    """On these kernels or on stock, whatever the layer has attached."""
    layer, attached = trial.layer, trial.layer.decode_attention
    layer.decode_attention = kernels and Chosen({kernels: len(trial.batch.seq_lens)})
    try:
        return trial.run()
    finally:
        layer.decode_attention = attached


def _is_flashinfer(layer: "Backend") -> bool:
    return full_name(type(layer)) == _FLASHINFER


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
def _why_not_layer(module: Attention, config: VllmConfig, device: Device) -> Checks:
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    yield module.dtype not in (torch.bfloat16, torch.float16), reasons.NOT_16_BIT
    yield (
        module.kv_cache_torch_dtype != module.dtype
        and module.kv_cache_dtype not in _FP8_CACHES,
        f"the KV cache is {module.kv_cache_dtype}",
        reasons.use_unquantized_cache(module.dtype),
    )
    yield (
        module.kv_cache_dtype in _FP8_CACHES and not device.has_fp8,
        "the KV cache is FP8, which this GPU cannot convert",
        reasons.use_unquantized_cache(module.dtype),
    )
    layer = _for_text(module)
    advice = config.attention_config.backend and reasons.USE_DEFAULT_ATTENTION
    # Other GPUs have these two by default. No GPU has run ours beside them.
    is_asked = OTHER_GPUS.read() == "1"
    if is_asked and type(layer) is TritonAttentionImpl:
        yield layer.chunk_lookback >= 0, "the layer attends in chunks"
    elif is_asked and _is_flashinfer(layer):
        from vllm.v1.attention.backends.flashinfer import FlashInferMetadataBuilder

        # Any other would change the plan, and leave `unplanned` behind.
        builder = module.attn_backend.get_builder_cls()
        yield (
            builder is not FlashInferMetadataBuilder
            or builder.supports_update_block_table,
            f"{builder.__name__} has not been verified with the kernels",
        )
    else:
        yield (
            type(layer) is not FlashAttentionImpl,
            reasons.Reason(f"vLLM chose {type(layer).__name__}", advice),
        )
        yield (
            layer.vllm_flash_attn_version not in (2, 3, 4),
            f"vLLM chose FlashAttention {layer.vllm_flash_attn_version}",
        )
    yield module.attn_type != AttentionType.DECODER, "the layer is not a decoder's"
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
