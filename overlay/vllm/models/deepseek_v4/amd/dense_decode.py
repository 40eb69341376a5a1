# SPDX-License-Identifier: Apache-2.0
"""When DeepSeek-V4's decode on ROCm skips the ragged repack, and what it passes."""

from typing import TYPE_CHECKING, Any

import torch

import vllm.v1.attention.ops.rocm_aiter_mla_sparse as ops
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.triton_utils import tl
from vllm.v1.attention.ops.rocm_dense_rows import SlotRows, TopkRows

if TYPE_CHECKING:
    from vllm.models.deepseek_v4.amd.rocm import DeepseekV4ROCMAiterMLAAttention
    from vllm.models.deepseek_v4.sparse_mla import DeepseekV4FlashMLAMetadata
    from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWAMetadata

logger = init_logger(__name__)

# Each program of the kernel reads its whole row. V4 has 512 entries, and V4-Pro 1024.
_WIDTHS = (64, 128, 256, 512, 1024, 2048)
# vLLM 0.36.0 renamed the kernel that reads dense rows, and began to run it on gfx942.
SERVES_GFX942 = hasattr(ops, "_sparse_attn_decode_chunked_partial_kernel")
_GFX942_HEADS = 32
_AITER = "AITER runs the attention"
_TOO_OLD = "dense rows on gfx942 need vLLM 0.36.0 or later"
_FEW_HEADS = f"a gfx942 rank's heads are not a multiple of {_GFX942_HEADS}"
ADVICE = {
    _AITER: "Unset VLLM_ROCM_USE_AITER.",
    _TOO_OLD: "Upgrade vLLM.",
    _FEW_HEADS: "Use fewer tensor-parallel ranks.",
}


def why_not_model(heads: int, aiter: bool) -> str | None:
    """Check what the card, a rank's number of heads and the chosen backend decide."""
    if not (ops._ON_GFX950 or ops._ON_GFX942):
        return "the GPU is not a gfx950 or a gfx942"
    if aiter:
        return _AITER
    if ops._ON_GFX950:
        return None
    if not SERVES_GFX942:
        return _TOO_OLD
    if heads % _GFX942_HEADS:
        return _FEW_HEADS
    return None


def why_not_dense(layer: "DeepseekV4ROCMAiterMLAAttention") -> str | None:
    """The reason why this attention layer needs ragged input, or None."""
    if not hasattr(layer, "_use_aiter_sparse_mla_decode"):
        return "the attention layer is of an unknown kind"
    if reason := why_not_model(layer.padded_heads, layer._use_aiter_sparse_mla_decode):
        return reason
    if layer.compress_ratio == 4:
        indices = layer.topk_indices_buffer
        if indices is None or indices.ndim != 2 or indices.shape[1] not in _WIDTHS:
            return f"the top-k is not one of {_WIDTHS}"
        if indices.dtype != torch.int32 or indices.stride(1) != 1:
            return "the top-k indices are not rows of int32"
    return None


def is_dense(layer: "DeepseekV4ROCMAiterMLAAttention") -> bool:
    reason = why_not_dense(layer)
    logger.info_once(
        "DeepSeek-V4 decode metadata: %s.",
        f"ragged, because {reason}" if reason else "dense",
    )
    return reason is None


def all_dense(vllm_config: VllmConfig, layer_names: list[str]) -> bool:
    """Whether none of a metadata builder's layers needs ragged input."""
    layers = vllm_config.compilation_config.static_forward_context
    return bool(layer_names) and all(is_dense(layers.get(name)) for name in layer_names)


def slot_indices(slots: torch.Tensor, capacity: int) -> torch.Tensor:
    """What replaces the ragged indices of a C128 layer, with as many elements.

    Their number decides how the kernel is split, and so how it rounds. On gfx950 the
    ragged list is as long as this step's rows, and on gfx942 as the whole buffer's.
    """
    if ops._ON_GFX950:
        return slots
    return slots.as_strided((len(slots), capacity), (capacity, 1))


def slot_rows(lengths: torch.Tensor, capacity: int) -> Any:
    """What replaces the `indptr` of a C128 layer."""
    return SlotRows(lengths, tl.constexpr(capacity))


def topk_rows(
    buffer: torch.Tensor,
    swa_metadata: "DeepseekSparseSWAMetadata",
    attn_metadata: "DeepseekV4FlashMLAMetadata",
    block_size: int,
) -> tuple[torch.Tensor, Any]:
    """What replaces the ragged indices and the `indptr` of a C4 layer."""
    table = attn_metadata.block_table
    sizes = (buffer.stride(0), buffer.shape[1], table.stride(0), block_size)
    return buffer[: swa_metadata.num_decode_tokens], TopkRows(
        swa_metadata.is_valid_token,
        swa_metadata.token_to_req_indices,
        table,
        *map(tl.constexpr, sizes),
    )
