# SPDX-License-Identifier: Apache-2.0
"""Stock's attention metadata, less the schedules of FlashMLA and DeepGEMM."""

from typing import Any

import torch

from vllm.models.deepseek_v4.nvidia.flashmla import (
    DeepseekSparseSWAFlashMLABackend,
    DeepseekSparseSWAFlashMLAMetadataBuilder,
)
from vllm.models.deepseek_v4.sparse_mla import (
    DeepseekV4FlashMLABackend,
    DeepseekV4FlashMLAMetadataBuilder,
    build_c128a_topk_metadata,
)
from vllm.platforms.interface import DeviceCapability
from vllm.utils.math_utils import round_up
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.indexer import (
    DeepseekV4IndexerBackend,
    DeepseekV32IndexerMetadataBuilder,
)


class WindowBuilder(DeepseekSparseSWAFlashMLAMetadataBuilder):
    def build_tile_scheduler(self, num_decode_tokens: int) -> Any:
        return super().build_tile_scheduler(num_decode_tokens=0)


class WindowBackend(DeepseekSparseSWAFlashMLABackend):
    @staticmethod
    def get_builder_cls() -> type[WindowBuilder]:
        return WindowBuilder


class CompressedBuilder(DeepseekV4FlashMLAMetadataBuilder):
    def _build_c128a_metadata(
        self, cm: CommonAttentionMetadata, req_id_per_token: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Give every token cache slots, as stock does only for decode tokens."""
        if not (tokens := cm.num_actual_tokens):
            return {}
        keys = max(1, cm.max_seq_len // self.compress_ratio)
        slots, lengths, _ = build_c128a_topk_metadata(
            cm.positions[:tokens],
            self.compress_ratio,
            tokens,
            req_id_per_token,
            cm.block_table_tensor,
            self.kv_cache_spec.block_size // self.compress_ratio,
            cm.slot_mapping,
            self.c128a_global_decode_buffer,
            self.c128a_decode_lens_buffer,
            self.c128a_prefill_buffer,
            min(round_up(keys, 128), self.c128a_max_compressed),
        )
        return {
            "c128a_global_decode_topk_indices": slots,
            "c128a_decode_topk_lens": lengths,
        }


class CompressedBackend(DeepseekV4FlashMLABackend):
    """It keeps stock's name, by which vLLM picks the model's warm-ups."""

    @staticmethod
    def get_builder_cls() -> type[CompressedBuilder]:
        return CompressedBuilder

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major in (8, 9))


class IndexerBuilder(DeepseekV32IndexerMetadataBuilder):
    uses_deep_gemm = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Otherwise unequal requests are padded, which our routes do not read.
        self.use_flattening = True

    @staticmethod
    def _split_indexer_prefill_chunks(
        keys: torch.Tensor, rows: torch.Tensor, *_: int, request_offset: int, **__: Any
    ) -> list[tuple[slice, slice]]:
        """A chunk is one request. The layer divides its rows to fit the workspace."""
        return [
            (slice(request, request + 1), slice(0, count))
            for request, count in enumerate(rows.tolist(), request_offset)
            if count
        ]


class IndexerBackend(DeepseekV4IndexerBackend):
    @staticmethod
    def get_builder_cls() -> type[IndexerBuilder]:
        return IndexerBuilder
