# SPDX-License-Identifier: Apache-2.0
"""The attention layer, on the sparse MLA kernel of vLLM's Ampere package for V4.1.

That kernel also reads V4's cache records. It treats decode and prefill tokens alike:
each has a list of window slots, and one of compressed slots. Long prefills take a
kernel of our own.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch

import vllm.model_executor.kernels.mhc.triton_prenorm as triton_prenorm
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.models.deepseek_v4.attention import DeepseekV4Attention
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v4.nvidia.portable.backends import (
    CompressedBackend,
    WindowBackend,
)
from vllm.models.deepseek_v4.nvidia.portable.compressor import PortableCompressor
from vllm.models.deepseek_v4.nvidia.portable.indexer import PortableIndexer
from vllm.models.deepseek_v4.nvidia.portable.warmup import (
    register_portable,
    warm_up,
)
from vllm.models.deepseek_v4.nvidia.portable.weights import DequantizedAtLoad
from vllm.models.deepseek_v4.nvidia.portable.widened import (
    Pages,
    Request,
    WidenedAttention,
)
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4FlashMLAMetadata
from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.sparse_mla import (
    DIM,
    KEYS,
    ROPE_DIM,
    V4_RECORD,
    sparse_mla,
)
from vllm.overlay.paths.dsv4_portable import PATH
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWAMetadata

# Fewer tokens of a request would not repay three launches of their own.
MIN_WIDENED_TOKENS = 256


class PortableAttention(DeepseekV4Attention):
    backend_cls = CompressedBackend
    swa_backend_cls = WindowBackend
    compressor_cls = PortableCompressor

    def __init__(self, vllm_config: VllmConfig, **options: Any) -> None:
        registry = JitWarmupRegistry(vllm_config)
        with registry.activate():
            super().__init__(vllm_config, **options)
        register_portable(registry)
        warm_up.register_warmup(
            _compile_attention, self.n_local_heads, self.compress_ratio > 1
        )
        config = vllm_config.model_config.hf_config
        top_k = config.index_topk if self.compress_ratio == 4 else 0
        self.widened = WidenedAttention(
            self.n_local_heads, self.window_size, self.compress_ratio, top_k
        )
        warm_up.register_warmup(WidenedAttention.compile, self.widened)
        # Marlin would repack this weight for one product, and it takes one a group.
        self.wo_a.quant_method = DequantizedAtLoad()
        # The rest of the decoder layer needs DeepGEMM in this one place.
        triton_prenorm.enable()
        warm_up.register_warmup(
            triton_prenorm.compile_prenorm, config.hc_mult * (config.hc_mult + 2)
        )

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def _get_indexer_cls(self, vllm_config: VllmConfig) -> type[PortableIndexer]:
        return PortableIndexer

    def forward_mqa(
        self,
        q: torch.Tensor,
        kv: torch.Tensor,
        positions: torch.Tensor,
        output: torch.Tensor,
    ) -> None:
        """Attend, and undo the output's RoPE."""
        metadata = get_forward_context().attn_metadata
        if not isinstance(metadata, dict):
            # The profile run has no caches. Show vLLM the most that a step allocates.
            self.widened.new_keys(q, self.max_model_len)
            output.zero_()
            return
        window: DeepseekSparseSWAMetadata = metadata[self.swa_cache_layer.prefix]
        own = metadata.get(self.prefix)
        decodes = window.num_decode_tokens
        prefills = window.prefill_query_lens_cpu.tolist() if window.num_prefills else []
        total = decodes + sum(prefills)
        output[total:].zero_()
        if not total:
            return
        PATH.count("attention")
        keys = self._compressed_keys(own, window, total)
        cos_sin = self.rotary_emb.cos_sin_cache

        def attend(rows: slice, slots: torch.Tensor, lengths: torch.Tensor) -> None:
            compressed = keys and (self.kv_cache, keys[0][rows], keys[1][rows])
            sparse_mla(
                q[rows],
                *(self.swa_cache_layer.kv_cache, slots.flatten(1), lengths),
                *(compressed or (None, None, None)),
                *(self.attn_sink, self.scale, positions[rows], cos_sin, output[rows]),
                v4_records=True,
            )

        if decodes:
            attend(slice(0, decodes), window.decode_swa_indices, window.decode_swa_lens)
        for part, prefill in prefill_runs(prefills):
            rows = slice(decodes + part.start, decodes + part.stop)
            lengths = window.prefill_swa_lens[part]
            if prefill is None:
                attend(rows, window.prefill_swa_indices[part], lengths)
                continue
            request = Request(
                window.prefill_seq_lens[prefill:],
                int(window.prefill_seq_lens_cpu[prefill]),
                positions[rows],
                lengths,
                *self._pages(own, window, window.num_decodes + prefill),
                self.topk_indices_buffer[rows] if self.widened.top_k else None,
            )
            self.widened(
                request, q[rows], self.attn_sink, self.scale, cos_sin, output[rows]
            )

    def _pages(
        self,
        metadata: DeepseekV4FlashMLAMetadata,
        window: DeepseekSparseSWAMetadata,
        request: int,
    ) -> tuple[Pages, Pages | None]:
        recent = Pages(self.swa_cache_layer.kv_cache, window.block_table[request])
        if self.compress_ratio == 1:
            return recent, None
        return recent, Pages(self.kv_cache, metadata.block_table[request])

    def _compressed_keys(
        self,
        metadata: DeepseekV4FlashMLAMetadata,
        window: DeepseekSparseSWAMetadata,
        tokens: int,
    ) -> Any:
        """Each token's slots and their number. None if the layer has no such keys."""
        if self.compress_ratio == 1:
            return None
        if self.compress_ratio == 128:
            slots = metadata.c128a_global_decode_topk_indices
            return slots, metadata.c128a_decode_topk_lens
        return compute_global_topk_indices_and_lens(
            self.topk_indices_buffer[:tokens],
            window.token_to_req_indices,
            metadata.block_table,
            metadata.block_size // self.compress_ratio,
            window.is_valid_token,
        )

    def _o_proj(self, o: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        groups = self.n_local_groups
        weight = self.wo_a.weight.view(groups, self.o_lora_rank, -1)
        z = o.new_empty(len(o), groups, self.o_lora_rank)
        by_group = o.view(len(o), groups, weight.shape[-1]).transpose(0, 1)
        torch.bmm(by_group, weight.mT, out=z.transpose(0, 1))
        return self.wo_b(z.flatten(1))


def prefill_runs(tokens: list[int]) -> Iterator[tuple[slice, int | None]]:
    """Each long prefill's tokens and its number. Short ones in a row share a run."""
    start = 0
    for number, run in groupby(
        range(len(tokens)), lambda n: n if tokens[n] >= MIN_WIDENED_TOKENS else None
    ):
        if count := sum(tokens[n] for n in run):
            yield slice(start, start + count), number
            start += count


def _compile_attention(heads: int, compressed: bool) -> None:
    """Run one token that has no keys, in two splits, which also takes the merge."""
    with torch.device(current_platform.device_type):
        q = torch.zeros(1, heads, DIM, dtype=torch.bfloat16)
        keys = (
            torch.zeros(1, 1, V4_RECORD, dtype=torch.uint8),
            torch.zeros(1, 2 * KEYS, dtype=torch.int32),
            torch.zeros(1, dtype=torch.int32),
        )
        sparse_mla(
            q,
            *keys,
            *(keys if compressed else (None, None, None)),
            torch.zeros(heads, dtype=torch.float32),
            1.0,
            torch.zeros(1, dtype=torch.int64),
            torch.zeros(1, ROPE_DIM, dtype=torch.float32),
            torch.empty_like(q),
            splits=2,
            v4_records=True,
        )
