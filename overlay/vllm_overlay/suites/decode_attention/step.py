# SPDX-License-Identifier: Apache-2.0
"""Time one layer's decode step, with the metadata that a CUDA graph would have."""

from collections.abc import Sequence
from functools import partial

import torch

from vllm.model_executor.kernels.attention.decode.launch import Paged
from vllm.model_executor.kernels.attention.decode.stock import as_in_a_graph
from vllm.model_executor.kernels.attention.decode.trial import Trial
from vllm.model_executor.kernels.attention.decode.tuning import run_with
from vllm.overlay.tunable import STOCK_ERROR
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.timing import bytes_per_microsecond, time_captured
from vllm_overlay.suites.decode_attention.inputs import (
    TOLERANCE,
    Heads,
    attention_layer,
)

_DTYPE = torch.bfloat16
# Enough layers to hide the graph's launch, each with a cache of its own.
_LAYERS, _CACHE_TOKENS = 8, 1 << 20


def time_step(
    heads: Heads, lengths: Sequence[int], queries: int
) -> tuple[float, ...] | None:
    """Stock's microseconds, ours and the floor. None if the batch is too large."""
    with attention_layer(heads, _DTYPE, "cuda", None, queries, crowds=True) as layer:
        step = len(lengths) * queries, len(lengths)
        fitting = (n for n in layer.decode_attention.most_requests if n.blocks(*step))
        if (kernels := next(fitting, None)) is None:
            return None

        def call(chosen: Paged | None, trial: Trial) -> torch.Tensor:
            trial.key.neg_()  # In place of RoPE, which ours cannot overlap.
            return run_with(chosen, trial)

        count = min(max(_CACHE_TOKENS // sum(lengths), 1), _LAYERS)
        batch = lengths, [queries] * len(lengths)
        trials = [
            as_in_a_graph(Trial.make(layer, _DTYPE, "cuda", *batch))
            for _ in range(count)
        ]
        # With an FP8 cache, stock rounds the softmax's weights to FP8 too.
        stocks = STOCK_ERROR if heads.is_fp8 else TOLERANCE
        for chosen, limit in ((None, stocks), (kernels, TOLERANCE)):
            if not (error := trials[0].error(call(chosen, trials[0]))) < limit:
                raise OverlayError(f"attention is {error:.4f} from FP32 for {kernels}.")
        arms = [
            [partial(call, each, trial) for trial in trials] for each in (None, kernels)
        ]
        spacer, stock, ours = time_captured([[t.key.neg_ for t in trials], *arms])
    keys = sum(min(length, heads.window or length) for length in lengths)
    size = keys * heads.for_keys * 2 * heads.size * kernels.shape.cached.itemsize
    return stock - spacer, ours - spacer, size / bytes_per_microsecond()
