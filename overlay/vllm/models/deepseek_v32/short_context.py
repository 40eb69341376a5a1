# SPDX-License-Identifier: Apache-2.0
"""Select every key without scoring any, in a graph whose contexts fit the top-k."""

from typing import TYPE_CHECKING

import torch

from vllm.forward_context import get_forward_context
from vllm.triton_utils import tl, triton

if TYPE_CHECKING:
    from vllm.models.deepseek_v32.attention import DeepseekV32Indexer


def keeps_all_keys(indexer: "DeepseekV32Indexer") -> bool:
    return _short_lengths(indexer) is not None


def select_all_keys(indexer: "DeepseekV32Indexer") -> bool:
    """If `keeps_all_keys`, write what the indexer would. Say whether it does."""
    if (lengths := _short_lengths(indexer)) is None:
        return False
    indices, top_k = indexer.topk_indices_buffer, indexer.topk_tokens
    fill_all_keys[(lengths.numel(),)](
        indices, lengths, indices.stride(0), top_k, triton.next_power_of_2(top_k)
    )
    return True


def _short_lengths(indexer: "DeepseekV32Indexer") -> torch.Tensor | None:
    """One for each row. Those of padded rows are 0."""
    layers = get_forward_context().attn_metadata
    if not isinstance(layers, dict):
        return None
    step = layers.get(indexer.k_cache.prefix)
    bound = getattr(step, "context_bound", None)
    if step is None or not bound or bound > indexer.topk_tokens or step.num_prefills:
        return None
    lengths: torch.Tensor = step.decode.seq_lens
    is_dense = lengths.is_contiguous() and lengths.numel() == step.num_decode_tokens
    return lengths if is_dense and not step.decode.requires_padding else None


@triton.jit
def fill_all_keys(
    indices_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    stride: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, slots = tl.program_id(0), tl.arange(0, WIDTH)
    keys = tl.where(slots < tl.load(lengths_ptr + row), slots, -1)
    tl.store(indices_ptr + row * stride + slots, keys, slots < K)
