# SPDX-License-Identifier: Apache-2.0
"""Whether a call's tensors are laid out as our routes read them.

What the model's dimensions and the card decide is in `route`.
"""

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    BLOCK_KEYS,
    HEAD_COUNTS,
    HEAD_DIM,
    KEY_BYTES,
)
from vllm.overlay.reasons import Checks, Reason, predicate, unless
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadata

NOT_PLAIN = Reason(
    "the layer has context parallelism, candidate blocks, BF16 scores or a chosen "
    "top-k backend",
    "Use a Hopper GPU, with no context parallelism and no indexer options.",
)


@predicate
def why_not_layout(
    cache: torch.Tensor, queries: torch.Tensor, weights: torch.Tensor
) -> Checks:
    """Check what is the same in all calls of a layer."""
    yield (
        queries.dtype != torch.float8_e4m3fn
        or queries.shape[1:] not in [(heads, HEAD_DIM) for heads in HEAD_COUNTS],
        f"the queries are not 32 or 64 heads of {HEAD_DIM} E4M3 values",
    )
    yield (
        weights.dtype != torch.float32 or weights.shape[1:] != queries.shape[1:2],
        "the heads' weights are not FP32",
    )
    yield (
        cache.dtype != torch.uint8
        or cache.shape[1:] not in [(keys, KEY_BYTES) for keys in BLOCK_KEYS]
        or cache.stride()[1:] != (KEY_BYTES, 1)
        or (cache.stride(0) | cache.data_ptr()) % 16 != 0,
        "the cache is not aligned blocks of 32 or 64 FP8 keys",
    )


@predicate
def why_not_tensors(
    metadata: DeepseekV32IndexerMetadata,
    cache: torch.Tensor,
    queries: torch.Tensor,
    weights: torch.Tensor,
    indices: torch.Tensor,
    top_k: int,
) -> Checks:
    decode, rows = metadata.decode, metadata.num_decode_tokens

    yield unless(why_not_layout(cache, queries, weights))
    yield (
        decode.requires_padding
        or decode.seq_lens.numel() != rows
        or len(decode.block_table) != len(decode.seq_lens),
        "the requests are padded to equal numbers of rows",
    )
    yield (
        indices.shape[1:] != (top_k,)
        or {indices.dtype, decode.seq_lens.dtype, decode.block_table.dtype}
        != {torch.int32},
        "the indices are not int32 rows as wide as the top-k",
    )
    dense = (queries, weights, indices, decode.seq_lens)
    yield (
        decode.block_table.stride(1) != 1
        or not all(tensor.is_contiguous() for tensor in dense),
        "an input is not contiguous",
    )
    yield queries.data_ptr() % 16, "the queries are not aligned"
