# SPDX-License-Identifier: Apache-2.0
"""The kinds of sampling that get a graph, and which one a batch needs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from vllm.overlay.paths.step_graphs import PATH
from vllm.sampling_params import SamplingParams
from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sample
from vllm.v1.worker.gpu.step_graphs import shortlist

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.sample.output import SamplerOutput
    from vllm.v1.worker.gpu.sample.sampler import Sampler


class Sampling(Enum):
    """Each of the first four launches the kernels of the one before it, and more.

    Those kernels leave alone the row of a request that does not ask for them.
    """

    PLAIN = "greedy, or at temperature 1"
    SCALED = "at any temperature"
    FILTERED = "with min-p, top-k or top-p"
    PENALISED = "with penalties, a logit bias or min_tokens"
    # It draws from torch's generator on the host, so it runs between two graphs.
    FLASHINFER = "with top-k or top-p, by FlashInfer"
    PENALISED_FLASHINFER = "with penalties and the like, by FlashInfer"

    @property
    def is_flashinfers(self) -> bool:
        return self in (Sampling.FLASHINFER, Sampling.PENALISED_FLASHINFER)

    def example(self) -> SamplingParams:
        """Parameters for which the sampler launches all the kernels of this kind."""
        if self in (Sampling.PLAIN, Sampling.SCALED):
            return SamplingParams(
                temperature=1 if self is Sampling.PLAIN else 2, seed=0
            )
        seed = None if self.is_flashinfers else 0
        found = SamplingParams(temperature=2, min_p=0.1, top_k=1, top_p=0.5, seed=seed)
        if self in (Sampling.PENALISED, Sampling.PENALISED_FLASHINFER):
            found.presence_penalty, found.logit_bias = 1, {0: 1}
        return found


class Choice(NamedTuple):
    kind: Sampling
    # FlashInfer has another kernel for each of these, and for both.
    has_top_k: bool = False
    has_top_p: bool = False
    has_shortlist: bool = False


def kinds_of(runner: GPUModelRunner) -> list[Sampling]:
    """vLLM verifies drafts without FlashInfer."""
    uses_flashinfer = runner.sampler.use_flashinfer and runner.decode_query_len == 1
    return [each for each in Sampling if uses_flashinfer or not each.is_flashinfers]


def choose(
    sampler: Sampler, slots: np.ndarray, kinds: Collection[Sampling]
) -> Choice | None:
    """None if a request in these slots needs a stage that no graph holds."""
    if not kinds or sampler.get_logprobs_dims(slots) is not None:
        return None
    if not sampler.needs_logits_processing[slots].any():
        return Choice(Sampling.PLAIN)
    if not sampler.may_mask_logits[slots].any():
        return Choice(Sampling.SCALED)
    bias, penalties, bad_words = sampler.logits_processors
    uses = [bias.restore_when_all_masked.np, bad_words.num_bad_words.np]
    if sampler.thinking_budget_state.enabled:
        uses.append(sampler.thinking_budget_state.use_thinking_budget)
    if any(used[slots].any() for used in uses):
        return None
    is_penalised = (bias.use_logit_bias[slots] | penalties.use_penalty[slots]).any()
    states = sampler.sampling_states
    has_top_k = bool((states.top_k.np[slots] != states.vocab_size).any())
    has_top_p = bool((states.top_p.np[slots] != 1).any())
    if (
        Sampling.FLASHINFER in kinds
        and (has_top_k or has_top_p)
        and not (states.any_greedy(slots) or states.any_explicit_seed(slots))
    ):
        kind = Sampling.PENALISED_FLASHINFER if is_penalised else Sampling.FLASHINFER
        is_few = shortlist.serves(states.vocab_size, int(states.top_k.np[slots].max()))
        return Choice(kind, has_top_k, has_top_p, has_top_p and is_few)
    return Choice(Sampling.PENALISED if is_penalised else Sampling.FILTERED)


@dataclass(frozen=True)
class Draw:
    """FlashInfer's part of a step, and the graph that follows it."""

    top_k: torch.Tensor
    top_p: torch.Tensor
    tokens: torch.Tensor
    rest: torch.cuda.CUDAGraph


@dataclass(frozen=True)
class SamplingGraph:
    logits: torch.Tensor
    graph: torch.cuda.CUDAGraph
    # Each replay overwrites its tensors.
    output: SamplerOutput
    draw: Draw | None = None

    def replay(self, logits: torch.Tensor, choice: Choice) -> SamplerOutput:
        self.logits.copy_(logits)
        self.graph.replay()
        if draw := self.draw:
            if choice.has_shortlist and not shortlist.WRAPPED.reason():
                PATH.count("shortlist")
                shortlist.sample(self.logits, draw.top_k, draw.top_p, draw.tokens)
            else:
                top_k = draw.top_k if choice.has_top_k else None
                top_p = draw.top_p if choice.has_top_p else None
                draw.tokens.copy_(flashinfer_sample(self.logits, top_k, top_p))
            draw.rest.replay()
        return self.output
