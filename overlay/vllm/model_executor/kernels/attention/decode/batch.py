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
    if not _is_plain(metadata):
        return None
    if hasattr(metadata, "unplanned"):
        requests = metadata.unplanned
    else:
        requests = (
            metadata.max_query_len,
            metadata.query_start_loc,
            metadata.seq_lens,
            metadata.block_table,
        )
    return requests and Batch(metadata.num_actual_tokens, metadata.causal, *requests)


def _is_plain(metadata: "Metadata") -> bool:
    """Only FlashAttention's window reaches later keys, so the others must be causal."""
    causal = metadata.causal
    if hasattr(metadata, "unplanned"):  # FlashInfer's.
        return causal is True and metadata.mm_prefix_query_range_tensor is None
    if metadata.rswa_prefix_lens is not None:
        return False
    if hasattr(metadata, "mm_prefix_query_range_tensor"):  # FlashAttention's.
        is_known = isinstance(causal, bool)
        return is_known and metadata.mm_prefix_query_range_tensor is None
    return causal is True and metadata.mm_prefix_range_tensor is None  # Triton's.
