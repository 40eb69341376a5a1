# SPDX-License-Identifier: Apache-2.0
"""Time layers with and without their blocks, in CUDA graphs and from a cold L2."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from vllm.model_executor.layers.fused_moe.dispatch.block.layer import MoEBlock
from vllm.model_executor.layers.fused_moe.dispatch.block.trial import Trial
from vllm.overlay.timing import MIN_SPEEDUP, Stopwatch, sample_in_graphs

# vLLM's default capture sizes, as far as the kernels go.
SIZES = (1, 2, 4, 8, 16, 24, 32)
_CALLS, _ROUNDS = 8, 9
Arm = Callable[[Trial], object]


def trials(blocks: Sequence[MoEBlock], tokens: int) -> list[Trial]:
    """They go through the layers, as a step does."""
    layers = itertools.islice(itertools.cycle(blocks), _CALLS)
    return [Trial.make(block, tokens, seed) for seed, block in enumerate(layers)]


def sample(
    blocks: Sequence[MoEBlock], tokens: int, arms: Sequence[Arm], rounds: int = _ROUNDS
) -> list[list[float]]:
    """Each arm's microseconds for one call, in each round."""
    calls = trials(blocks, tokens)
    return sample_in_graphs(
        [[partial(arm, trial) for trial in calls] for arm in arms], rounds
    )


def speedups(blocks: Sequence[MoEBlock], stopwatch: Stopwatch) -> dict[int, float]:
    """The fastest round counts, since other work on the GPU only ever adds."""
    arms = Trial.unfused, Trial.fused
    times = {m: stopwatch.fastest(partial(sample, blocks, m, arms)) for m in SIZES}
    return {m: unfused / fused for m, (unfused, fused) in times.items()}


def winning_sizes(speedups: dict[int, float]) -> range:
    """The longest run of timed sizes that win, with the sizes between them."""
    runs = itertools.groupby(speedups, lambda m: speedups[m] >= MIN_SPEEDUP)
    best = max((list(run) for wins, run in runs if wins), key=len, default=None)
    return range(best[0], best[-1] + 1) if best else range(0)
