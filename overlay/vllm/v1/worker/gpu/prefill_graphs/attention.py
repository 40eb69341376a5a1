# SPDX-License-Identifier: Apache-2.0
"""Attention metadata that serves every batch that fits a graph."""

from dataclasses import replace

from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionMetadata,
    FlashAttentionMetadataBuilder,
)
from vllm.v1.worker.gpu.prefill_graphs.linear_attention import PaddedGDNBuilder
from vllm.v1.worker.utils import AttentionGroup, groups_with_metadata_builders

# Each split of the keys needs an FP32 copy of the output. This bounds splits x tokens.
_SPLIT_TOKENS = 4096


class PaddedFlashAttentionBuilder(FlashAttentionMetadataBuilder):
    """FlashAttention reads the lengths from the runner's buffers, so nothing is staged.

    Its schedule depends on host values that a graph freezes. A schedule made outside
    the graph might not match them, so each call makes its own.
    """

    def __init__(self, stock: FlashAttentionMetadataBuilder) -> None:
        self.__dict__.update(stock.__dict__)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FlashAttentionMetadata:
        metadata = super().build(common_prefix_len, common_attn_metadata, True)
        most = max(1, _SPLIT_TOKENS // metadata.num_actual_tokens)
        metadata.max_num_splits = min(metadata.max_num_splits, most)
        return metadata


def padded_groups(groups: list[list[AttentionGroup]]) -> list[list[AttentionGroup]]:
    """The runner's attention groups, with our builders in place of vLLM's."""

    def padded(group: AttentionGroup) -> AttentionGroup:
        stock = group.get_metadata_builder()
        is_flash = isinstance(stock, FlashAttentionMetadataBuilder)
        builder = PaddedFlashAttentionBuilder if is_flash else PaddedGDNBuilder
        return replace(group, metadata_builders=[builder(stock)])

    return [list(map(padded, groups_with_metadata_builders(each))) for each in groups]
