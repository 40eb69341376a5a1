# SPDX-License-Identifier: Apache-2.0
"""Capture FULL decode graphs per context bound, and replay the smallest that fits.

A context bound is the longest sequence that a graph may be replayed on. A twin is a
second capture of one of vLLM's graphs, with the same batch shape and buffers, under a
lower bound. vLLM's own graph serves every length up to `max_model_len`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import vllm.envs as envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.overlay import reasons
from vllm.overlay.device import Device, current_device
from vllm.overlay.paths.context_buckets import PATH
from vllm.overlay.ranks import on_any_rank
from vllm.overlay.reasons import Checks, predicate
from vllm.overlay.watch import why_altered

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.cudagraph_utils import (
        BatchExecutionDescriptor as Descriptor,
    )
    from vllm.v1.worker.gpu.input_batch import InputBatch


_V41 = "DeepseekV41ForCausalLM"
# All but the first have an indexer over uncompressed keys.
ARCHITECTURES = (
    "DeepseekV4ForCausalLM",
    _V41,
    "DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM",
)
_MULTIPLES = (1, 2, 8, 32, 64)
# Larger batches get no twin just to skip the indexer, or to change between stock's and
# the fused route. On an H100, skipping saves DeepSeek-V4 2.3% of a step at 32 requests,
# and 1.8% at 64.
MAX_SHORT_REQUESTS = 32


@predicate
def why_not_buckets(vllm_config: VllmConfig, device: Device) -> Checks:
    """Check the engine's configuration and the card. No call adds a reason."""
    parallel = vllm_config.parallel_config
    yield (
        envs.VLLM_OVERLAY_CONTEXT_BUCKETS == "off",
        reasons.setting("VLLM_OVERLAY_CONTEXT_BUCKETS", "off"),
    )
    yield not device.capability, reasons.NOT_NVIDIA
    yield (
        vllm_config.model_config.architecture == _V41 and not device.is_hopper,
        "DeepSeek-V4.1 decodes in another way on cards other than Hopper",
        reasons.USE_HOPPER,
    )
    yield (
        parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "context parallelism splits the lengths",
        reasons.use_tensor_parallelism("context"),
    )
    # Each rank would pick a graph from its own batch, and graphs hold collectives.
    yield (
        parallel.data_parallel_size > 1,
        "data-parallel ranks must replay the same graph",
        reasons.use_tensor_parallelism("data"),
    )
    yield (
        not vllm_config.compilation_config.cudagraph_mode.separate_routine(),
        "decode batches have no graphs of their own",
        reasons.USE_GRAPHS,
    )


def short_bound(config: Any) -> int:
    """Up to this many tokens, every indexer of the model selects all its keys."""
    if not hasattr(config, "compress_rates"):
        return int(config.index_topk)
    ratios = (config.compress_rates.get(kind, 0) for kind in config.layer_types)
    return int(config.index_topk * min((n for n in ratios if n > 1), default=0))


def context_bounds(short: int, max_model_len: int) -> list[int]:
    """In ascending order, and ending with `max_model_len`."""
    bounds = envs.VLLM_OVERLAY_CONTEXT_BUCKETS
    if bounds == "auto":
        bounds = [short * multiple for multiple in _MULTIPLES]
    return [*(bound for bound in bounds if 0 < bound < max_model_len), max_model_len]


class ContextBuckets:
    """Adds twins to a graph manager's descriptors, and picks among them."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        descriptors: dict[CUDAGraphMode, list[Descriptor]],
    ) -> None:
        self._twins: dict[Descriptor, list[Descriptor]] = {}
        full = descriptors.get(CUDAGraphMode.FULL)
        model = vllm_config.model_config
        if not full or model.architecture not in ARCHITECTURES:
            return
        layers = vllm_config.compilation_config.static_forward_context.values()
        own = why_not_buckets(vllm_config, current_device()) or why_altered(
            _skipped(layers)
        )
        if reason := on_any_rank(own):
            PATH.report("none", reason)
            return

        self._short = short_bound(model.hf_text_config)
        # Set by the patch dsv4-indexer, whose routes may depend on the bound.
        self._indexers = {getattr(each, "decode_indexer", None) for each in layers}
        bounds = context_bounds(self._short, model.max_model_len)
        self._twins = {
            descriptor: sorted(self._twins_of(descriptor, bounds), key=_bound_of)
            for descriptor in full
            if descriptor.num_ubatches == 1
        }
        twins = [twin for each in self._twins.values() for twin in each]
        # Last, since memory profiling samples the first, which must be the largest.
        full += twins
        captured = sorted({*map(_bound_of, twins), model.max_model_len})
        PATH.report(
            f"{len(twins)} more CUDA graphs, for contexts of up to "
            f"{', '.join(map(str, captured))} tokens",
            on=bool(twins),
        )

    def select(self, descriptor: Descriptor, batch: InputBatch) -> Descriptor:
        """The graph to replay. The CPU's lengths count every draft as accepted."""
        if twins := self._twins.get(descriptor):
            longest = int(batch.seq_lens_cpu_upper_bound.max())
            for twin in twins:
                if twin.context_bound >= longest:
                    PATH.count("bounded")
                    return twin
        return descriptor

    def floor(self, descriptor: Descriptor) -> int:
        """The graph serves only longer contexts, since a twin takes the rest."""
        twins = self._twins.get(replace(descriptor, context_bound=None), ())
        bound = descriptor.context_bound or math.inf
        lower = max((n for n in map(_bound_of, twins) if n < bound), default=0)
        return lower if _is_small(descriptor) else 0

    def _twins_of(
        self, descriptor: Descriptor, bounds: list[int]
    ) -> Iterator[Descriptor]:
        """One for each bound whose graph would differ from the next larger one's."""
        ranges = list(itertools.pairwise([0, *bounds]))
        # vLLM's own graph never skips, even if `max_model_len` is short.
        larger = self._scoring(descriptor, *ranges[-1])
        for floor, bound in reversed(ranges):
            skips = bound <= self._short and _is_small(descriptor)
            work = None if skips else self._scoring(descriptor, floor, bound)
            if work != larger:
                yield replace(descriptor, context_bound=bound)
            larger = work

    def _scoring(self, descriptor: Descriptor, floor: int, bound: int) -> Hashable:
        floor = floor if _is_small(descriptor) else 0
        rows = descriptor.uniform_token_count or 1
        return frozenset(
            indexer.graph_variant(descriptor.num_tokens // rows, rows, bound, floor)
            for indexer in self._indexers
            if indexer is not None
        )


def _skipped(layers: Iterable[object]) -> Iterator[object]:
    """What a twin for short contexts does not call."""
    for layer in layers:
        for name in ("wq_b", "indexer_op"):
            if module := getattr(getattr(layer, "indexer", None), name, None):
                yield module


def _is_small(descriptor: Descriptor) -> bool:
    return (descriptor.num_reqs or descriptor.num_tokens) <= MAX_SHORT_REQUESTS


def _bound_of(descriptor: Descriptor) -> int:
    return int(descriptor.context_bound)


def set_context_bound(
    attn_metadata: dict[str, Any] | None, descriptor: Descriptor, floor: int = 0
) -> None:
    """Tell the layers, as a graph is warmed up or captured, which lengths it serves."""
    for metadata in (attn_metadata or {}).values():
        if hasattr(metadata, "context_bound"):
            metadata.context_bound = descriptor.context_bound
            metadata.context_floor = floor
