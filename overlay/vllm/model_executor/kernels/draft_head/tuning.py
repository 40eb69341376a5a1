# SPDX-License-Identifier: Apache-2.0
"""Offer the tuner a drafter's LM heads."""

from collections.abc import Iterator
from functools import cached_property, partial

import torch

from vllm.config import VllmConfig
from vllm.model_executor.kernels.draft_head.shortlist import Rescore, Shortlist
from vllm.model_executor.kernels.gemv.layouts import STEP
from vllm.model_executor.kernels.gemv.linear_kernel import (
    SIZES,
    Kernel,
    candidates,
    served_tokens,
)
from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm.model_executor.kernels.jit.requirements import why_not_kernels
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.overlay import reasons
from vllm.overlay.device import Device
from vllm.overlay.paths.draft_head import ENABLED, PATH
from vllm.overlay.reasons import Checks, predicate, refuse_for, refuse_if, unless
from vllm.overlay.reloads import after_reloads
from vllm.overlay.timing import Calls
from vllm.overlay.tunable import ROUNDING, Speedups, Tunable, by_kind, errors, winner

# All that they take from their logits is the largest.
_DRAFTERS = (
    "vllm.v1.worker.gpu.spec_decode.mtp.speculator.MTPSpeculator",
    "vllm.v1.worker.gpu.spec_decode.eagle.speculator.EagleSpeculator",
    "vllm.v1.worker.gpu.spec_decode.dflash.speculator.DFlashSpeculator",
    "vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator.StandaloneARSpeculator",
)
_SHARE_OF_THE_CACHE = 0.01
# Four bits give 0.1.
_ROUGH_ERROR = 0.3


def offer(config: VllmConfig, models: torch.nn.Module, device: Device) -> list[Tunable]:
    if (drafter := getattr(models, "drafter", None)) is None:
        return []
    refuse_for(_why_not_engine(config, device))
    heads = [each for each in drafter.modules() if isinstance(each, ParallelLMHead)]
    if isinstance(tied := getattr(drafter, "lm_head", None), VocabParallelEmbedding):
        heads.append(tied)
    kinds = by_kind(PATH, dict.fromkeys(heads), _recognise)
    size = sum(sum(kind.stored.sizes()) * len(own) for kind, own in kinds.items())
    refuse_if(
        size > _SHARE_OF_THE_CACHE * _room(config, models, device),
        f"its copy of the head, {size >> 20} MiB, would take over 1% of the KV cache",
    )
    return [Heads(kind, own, models, device) for kind, own in kinds.items()]


class Heads(Tunable):
    """A candidate has a kernel for each range of tokens."""

    kind: Rescore
    route = "shortlist"
    sizes = tuple(size for each in SIZES.values() for size in each)

    def __init__(
        self,
        kind: Rescore,
        heads: list[VocabParallelEmbedding],
        models: torch.nn.Module,
        device: Device,
    ) -> None:
        self.kind, self._heads, self._models = kind, heads, models
        ranges = [candidates(kind.stored, kind.dtype, device, False, n) for n in SIZES]
        self.candidates = [
            tuple(each[min(index, len(each) - 1)] for each in ranges)
            for index in range(max(map(len, ranges)))
        ]

    def kernels(self) -> list[Kernels]:
        return [self.kind, *dict.fromkeys(k for each in self.candidates for k in each)]

    def checks(self) -> Checks:
        for kernel, x in self._trials():
            ours, stock = self._shortlists[0].logits(kernel, x), self._stock(x)
            yield (
                not errors(ours, stock).max() <= _ROUGH_ERROR,
                "its logits are not the head's",
            )
            # The rough logit of another token may be larger, in about 1 of 200.
            chosen = ours.argmax(1, keepdim=True)
            is_exact = (
                errors(ours.gather(1, chosen), stock.gather(1, chosen)) <= 2 * ROUNDING
            )
            yield is_exact.float().mean() < 0.7, "its largest logits are not exact"

    def arms(self, size: int) -> list[Calls]:
        x, logits = self._random_tokens(size), self._shortlists[0].logits
        ours = (partial(logits, _for(size, each), x) for each in self.candidates)
        return [[call] for call in (partial(self._stock, x), *ours)]

    def attach(self, member: object, speedups: Speedups | None) -> str | None:
        kernels = {
            tokens: _for(tokens, self.candidates[best])
            for most in SIZES
            for tokens, timed in served_tokens(most).items()
            if speedups and (best := winner(speedups[timed])) is not None
        }
        if not kernels:
            return None
        of_the_target = set(self._models.target.modules())
        for shortlist in self._shortlists:
            shortlist.kernels = kernels
            after_reloads(self._models, shortlist.refresh)
        for module in self._models.drafter.modules():
            if isinstance(module, LogitsProcessor) and module not in of_the_target:
                own = {each.head: each for each in self._shortlists}
                module.shortlists = module.shortlists | own
        return f"a 4-bit shortlist for up to {max(kernels)} tokens"

    @cached_property
    def _shortlists(self) -> list[Shortlist]:
        return [Shortlist(self.kind, head) for head in self._heads]

    def _trials(self) -> Iterator[tuple[Kernel, torch.Tensor]]:
        for kernel in dict.fromkeys(k for each in self.candidates for k in each):
            for size in SIZES[kernel.most_tokens]:
                if size >= 8:
                    yield kernel, self._random_tokens(size)

    def _stock(self, x: torch.Tensor) -> torch.Tensor:
        return self._heads[0].quant_method.apply(self._heads[0], x)

    def _random_tokens(self, count: int) -> torch.Tensor:
        device, shape = self._heads[0].weight.device, (count, self.kind.columns)
        random = torch.Generator(device).manual_seed(0)
        return torch.randn(
            shape, generator=random, device=device, dtype=self.kind.dtype
        )


def _for(tokens: int, candidate: tuple[Kernel, ...]) -> Kernel:
    return next(each for each in candidate if tokens <= each.most_tokens)


def _recognise(head: VocabParallelEmbedding) -> tuple[Rescore, VocabParallelEmbedding]:
    method = type(head.quant_method)
    refuse_if(
        method not in (UnquantizedEmbeddingMethod, UnquantizedLinearMethod),
        "the drafter's head is quantised already",
    )
    rows, columns = head.weight.shape
    kind = Rescore(rows, columns, head.weight.dtype)
    refuse_if(kind.dtype not in (torch.bfloat16, torch.float16), reasons.NOT_16_BIT)
    refuse_if(
        kind.rows % 16 or kind.columns % STEP or not kind.takes(head.weight),
        f"the head is not a matrix of whole tiles of 16 x {STEP}",
    )
    return kind, head


def _room(config: VllmConfig, models: torch.nn.Module, device: Device) -> float:
    """About the KV cache's bytes, or what a cache of a set size leaves unused."""
    cache, weights = config.cache_config, sum(n.nbytes for n in models.parameters())
    if fixed := cache.kv_cache_memory_bytes:
        return max(fixed, device.memory_bytes - weights - fixed)
    # A tenth goes to activations and graphs.
    return 0.9 * (cache.resolved_gpu_memory_utilization * device.memory_bytes - weights)


@predicate
def _why_not_engine(config: VllmConfig, device: Device) -> Checks:
    speculation, model = config.speculative_config, config.model_config
    yield ENABLED.read() == "0", reasons.setting(ENABLED.name, 0)
    yield unless(why_not_kernels(config, device))
    yield (
        speculation.speculator_config.speculator_class not in _DRAFTERS,
        f"it does not know how {speculation.method} drafts use their logits",
    )
    yield (
        speculation.draft_sample_method != "greedy"
        or speculation.enable_adaptive_verification,
        "the drafts need all their logits",
        "Leave out draft_sample_method and enable_adaptive_verification.",
    )
    yield model.head_dtype != model.dtype, "the logits have a dtype of their own"
    yield (
        model.enable_sleep_mode,
        "sleep would not free its copy of the head",
        "Leave out --enable-sleep-mode.",
    )
