# SPDX-License-Identifier: Apache-2.0
"""What the kernels read of each backend's metadata."""

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch

if TYPE_CHECKING:
    from vllm.v1.attention.backends.flash_attn import (
        FlashAttentionImpl,
        FlashAttentionMetadata,
    )
    from vllm.v1.attention.backends.flashinfer import FlashInferImpl, FlashInferMetadata
    from vllm.v1.attention.backends.triton_attn import (
        TritonAttentionImpl,
        TritonAttentionMetadata,
    )

    Backend: TypeAlias = FlashAttentionImpl | TritonAttentionImpl | FlashInferImpl
    Metadata: TypeAlias = (
        FlashAttentionMetadata | TritonAttentionMetadata | FlashInferMetadata
    )


class Batch(NamedTuple):
    tokens: int
    is_causal: bool
    most_queries: int
    # By request.
    query_starts: torch.Tensor
    lengths: torch.Tensor
    pages: torch.Tensor


def plain_batch(metadata: "Metadata") -> Batch | None:
    """None if it has a mask that the kernels do not know."""
    causal = metadata.causal
    # Only FlashAttention's window reaches later keys.
    if hasattr(metadata, "unplanned"):  # FlashInfer's.
        is_plain = metadata.mm_prefix_query_range_tensor is None and causal is True
        requests = metadata.unplanned
    else:
        if hasattr(metadata, "mm_prefix_query_range_tensor"):
            is_plain = metadata.mm_prefix_query_range_tensor is None
        else:  # Triton's.
            is_plain = metadata.mm_prefix_range_tensor is None and causal is True
        is_plain = is_plain and metadata.rswa_prefix_lens is None
        requests = (
            metadata.max_query_len,
            metadata.query_start_loc,
            metadata.seq_lens,
            metadata.block_table,
        )
    if not (is_plain and requests and isinstance(causal, bool)):
        return None
    return Batch(metadata.num_actual_tokens, causal, *requests)
