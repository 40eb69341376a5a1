# SPDX-License-Identifier: Apache-2.0
"""Choose the numbers of tokens that get a graph."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import torch

from vllm.config import VllmConfig
from vllm.overlay.paths import uncounted
from vllm.overlay.paths.prefill_graphs import MOST_TOKENS, user_set_capture_sizes
from vllm.overlay.ranks import of_all_ranks

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_MOST_TOKENS = 8192
# From each size on, the distance to the next. A short prefill's time goes into reading
# the weights, so its padding is nearly free.
_STRIDES = {0: 16, 64: 32, 128: 64, 512: 128, 2048: 256, 4096: 512}
# At this size the host is the slower side, even for a large model.
_FEW_TOKENS = 64
# Attention is left out of the timing, and it weighs more on the host than on the GPU.
# A hybrid model's takes many launches.
_MARGIN, _HYBRID_MARGIN = 1.25, 1.75
_SHARE_OF_CACHE = 0.03
# What the driver keeps for one layer in one graph.
_BYTES_A_LAYER = 128 << 10


def possible(config: VllmConfig) -> list[int]:
    """Ascending. With `auto`, `worthwhile` drops the largest."""
    compilation, scheduler = config.compilation_config, config.scheduler_config
    limit = MOST_TOKENS.read()
    most = min(
        limit if isinstance(limit, int) else _MOST_TOKENS,
        scheduler.max_num_batched_tokens,
        scheduler.max_num_seqs * config.model_config.max_model_len,
    )
    if not user_set_capture_sizes(compilation):
        return grid(most)
    theirs = compilation.prefill_cudagraph_capture_token_sizes
    return [each for each in theirs if _STRIDES[0] <= each <= most]


def grid(most: int) -> list[int]:
    sizes, size = [], _STRIDES[0]
    while size < most:
        sizes.append(size)
        size += max(stride for start, stride in _STRIDES.items() if start <= size)
    return [*sizes, most] if most >= _STRIDES[0] else []


def is_measured(config: VllmConfig) -> bool:
    is_given = user_set_capture_sizes(config.compilation_config)
    return MOST_TOKENS.read() == "auto" and not is_given


def worthwhile(runner: GPUModelRunner, sizes: list[int]) -> list[int]:
    """Those below the size at which the GPU sets the pace, as far as memory allows.

    Above it a graph saves nothing, and its padding costs time. All ranks call this.
    """
    torch.accelerator.empty_cache()
    before = torch.accelerator.memory_reserved()
    host, largest = (_seconds(runner, n) for n in (_FEW_TOKENS, sizes[-1]))
    activations = torch.accelerator.memory_reserved() - before
    torch.accelerator.empty_cache()
    budget = _budget(runner, activations)
    layers = runner.model_config.get_total_num_hidden_layers()
    # vLLM pads this far already.
    least = runner.compilation_config.max_prefill_cudagraph_capture_tokens
    margin = _HYBRID_MARGIN if runner.model_config.is_hybrid else _MARGIN
    useful = max(least, margin * sizes[-1] * host / largest)
    count = sum(
        size <= useful
        and activations * size / sizes[-1] + number * layers * _BYTES_A_LAYER <= budget
        for number, size in enumerate(sizes, 1)
    )
    return sizes[: min(of_all_ranks(count))]


def _seconds(runner: GPUModelRunner, tokens: int) -> float:
    """Of the eager run with which vLLM profiles its memory."""
    times = []
    for _ in range(3):
        torch.accelerator.synchronize()
        start = time.perf_counter()
        with uncounted():
            runner._dummy_run(
                min(tokens, runner.max_num_tokens),
                skip_attn=True,
                is_profile=True,
                randomize_inputs=True,
            )
        torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def _budget(runner: GPUModelRunner, activations: int) -> float:
    """The graphs' pool comes on top of what an eager step needs."""
    cache, (free, total) = runner.cache_config, torch.accelerator.get_memory_info()
    spare = (free - activations) / 2
    if cache.kv_cache_memory_bytes:  # Then the cache does not pay for them.
        return spare
    # vLLM has yet to give the cache its memory.
    used = torch.accelerator.memory_reserved() + activations
    return min(spare, _SHARE_OF_CACHE * (total * cache.gpu_memory_utilization - used))
