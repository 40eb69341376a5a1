# SPDX-License-Identifier: Apache-2.0
"""The kinds of sampling that get a graph, and which one a batch needs."""

from enum import Enum

import numpy as np

from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.sampler import Sampler


class Sampling(Enum):
    """Each kind launches the kernels of the one before it, and more.

    Those kernels leave alone the row of a request that does not ask for them.
    """

    PLAIN = "greedy, or at temperature 1"
    SCALED = "at any temperature"
    FILTERED = "with min-p, top-k or top-p"

    def example(self) -> SamplingParams:
        """Parameters for which the sampler launches all the kernels of this kind."""
        if self is Sampling.FILTERED:
            # The seed rules out FlashInfer's sampler, whose random state is the host's.
            return SamplingParams(temperature=2, min_p=0.1, top_k=1, top_p=0.5, seed=0)
        return SamplingParams(temperature=1 if self is Sampling.PLAIN else 2, seed=0)


def sampling_of(sampler: Sampler, slots: np.ndarray) -> Sampling | None:
    """None if a request in these slots needs a stage that no graph holds."""
    if sampler.get_logprobs_dims(slots) is not None:
        return None
    if not sampler.needs_logits_processing[slots].any():
        return Sampling.PLAIN
    if not sampler.may_mask_logits[slots].any():
        return Sampling.SCALED
    bias, penalties, bad_words = sampler.logits_processors
    uses = [bias.use_logit_bias, penalties.use_penalty, bad_words.num_bad_words.np]
    if sampler.thinking_budget_state.enabled:
        uses.append(sampler.thinking_budget_state.use_thinking_budget)
    return None if any(used[slots].any() for used in uses) else Sampling.FILTERED
