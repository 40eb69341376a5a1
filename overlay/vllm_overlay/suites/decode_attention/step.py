# SPDX-License-Identifier: Apache-2.0
"""Time one layer's decode step, with the metadata that a CUDA graph would have."""

from collections.abc import Sequence
from functools import partial

import torch

from vllm.config import AttentionConfig
from vllm.model_executor.kernels.attention.single_query.launch import SingleQuery
from vllm.model_executor.kernels.attention.single_query.trial import Trial
from vllm.v1.attention.backends.fa_utils import get_scheduler_metadata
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


def time_step(heads: Heads, lengths: Sequence[int]) -> tuple[float, ...] | None:
    """Stock's microseconds, ours and the floor. None if the batch is too large."""
    with attention_layer(heads, _DTYPE, "cuda") as layer:
        kernels = layer.single_query
        if len(lengths) > kernels.most_tokens:
            return None

        def call(chosen: SingleQuery | None, trial: Trial) -> torch.Tensor:
            layer.single_query = chosen
            trial.key.neg_()  # In place of RoPE, which ours cannot overlap.
            return trial.run()

        count = min(max(_CACHE_TOKENS // sum(lengths), 1), _LAYERS)
        trials = [Trial.make(layer, _DTYPE, "cuda", lengths) for _ in range(count)]
        for trial in trials:
            _schedule(trial)
        for chosen in (None, kernels):
            if not (error := trials[0].error(call(chosen, trials[0]))) < TOLERANCE:
                raise OverlayError(f"attention is {error:.4f} from FP32 for {kernels}.")
        arms = [
            [partial(call, each, trial) for trial in trials] for each in (None, kernels)
        ]
        spacer, stock, ours = time_captured([[t.key.neg_ for t in trials], *arms])
    keys = sum(min(length, heads.window or length) for length in lengths)
    size = keys * heads.for_keys * 2 * heads.size * _DTYPE.itemsize
    return stock - spacer, ours - spacer, size / bytes_per_microsecond()


def _schedule(trial: Trial) -> None:
    """As vLLM does once a step, outside the layers."""
    layer, batch = trial.layer, trial.batch
    batch.max_num_splits = AttentionConfig().flash_attn_max_num_splits_for_cuda_graph
    batch.scheduler_metadata = get_scheduler_metadata(
        len(batch.seq_lens),
        1,
        batch.max_seq_len,
        *(layer.num_heads, layer.num_kv_heads, layer.head_size, batch.seq_lens),
        cu_seqlens_q=batch.query_start_loc,
        page_size=trial.cache.shape[2],
        causal=True,
        window_size=layer.sliding_window,
        num_splits=batch.max_num_splits,
    )
