# SPDX-License-Identifier: Apache-2.0
"""The indexer of a C4 layer, with no DeepGEMM and no FP8 instructions."""

from typing import Any

import torch

import vllm.envs as envs
import vllm.model_executor.kernels.attention.dsa.decode_indexer.hooks as hooks
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import Batch, Size
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import score_bytes
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer, DeepseekV4IndexerCache
from vllm.models.deepseek_v4.nvidia.portable.backends import IndexerBackend
from vllm.models.deepseek_v4.nvidia.portable.compressor import PortableCompressor
from vllm.models.deepseek_v4.nvidia.portable.prefill import (
    compile_prefill,
    index_prefill,
)
from vllm.models.deepseek_v4.nvidia.portable.queries import (
    compile_queries,
    quantize_queries,
)
from vllm.models.deepseek_v4.nvidia.portable.warmup import warm_up
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadata


class IndexerCache(DeepseekV4IndexerCache):
    def get_attn_backend(self) -> type[IndexerBackend]:
        return IndexerBackend


class Selector(torch.nn.Module):
    """Replaces `SparseAttnIndexer`, and takes the same arguments."""

    use_fp4_cache = False

    def __init__(
        self,
        k_cache: IndexerCache,
        quant_block_size: int,
        scale_fmt: str,
        topk_tokens: int,
        head_dim: int,
        max_model_len: int,  # In keys.
        max_total_seq_len: int,
        topk_indices_buffer: torch.Tensor,
        compress_ratio: int,
        **_: Any,
    ) -> None:
        super().__init__()
        self.k_cache, self.topk_indices_buffer = k_cache, topk_indices_buffer
        self.topk_tokens, self.max_model_len = topk_tokens, max_model_len
        self.compress_ratio = compress_ratio
        config = get_current_vllm_config()
        scheduler = config.scheduler_config
        rows = scheduler.max_num_seqs * (1 + config.num_speculative_tokens)
        self._most_decode_rows = min(rows, scheduler.max_num_batched_tokens)
        hooks.prepare_layer(self, config, deep_gemm=False)
        warm_up.register_warmup(compile_prefill, topk_tokens)

    def forward(
        self,
        hidden_states: torch.Tensor,
        queries: torch.Tensor,
        k: None,
        weights: torch.Tensor,
    ) -> None:
        budget = envs.VLLM_OVERLAY_INDEXER_WORKSPACE_MB << 20
        metadata = get_forward_context().attn_metadata
        if not isinstance(metadata, dict):
            # The profile run: show vLLM the most that a step allocates.
            row = score_bytes(Size(1, 1, self.max_model_len, self.topk_tokens))
            most = budget + max(2, self._most_decode_rows) * row
            weights.new_empty(most, dtype=torch.uint8)
            return
        name, cache = self.k_cache.prefix, self.k_cache.kv_cache
        step: DeepseekV32IndexerMetadata = metadata[name]
        indices = self.topk_indices_buffer
        done = hooks.index_decode_rows(
            *(name, cache, queries, weights, indices),
            *(self.topk_tokens, self.max_model_len),
            plain=True,
        )
        if done != step.num_decode_tokens:
            raise RuntimeError(
                "No route of the decode indexer takes this batch; the log says why. "
                "Report this, with that line."
            )
        # A request that has no key yet is in no chunk.
        indices[done : len(hidden_states)] = -1
        for chunk in step.prefill.chunks if step.prefill else ():
            rows = slice(chunk.token_start, chunk.token_end)
            lengths = chunk.cu_seqlen_ke
            size = Size(1, len(lengths), chunk.max_seqlen_k, self.topk_tokens)
            inputs = (queries[rows], weights[rows], lengths, chunk.block_table, cache)
            index_prefill(Batch(size, *inputs), indices[rows], budget)


class PortableIndexer(DeepseekV4Indexer):
    def _get_cache_cls(self) -> type[IndexerCache]:
        return IndexerCache

    def _get_compressor_cls(self) -> type[PortableCompressor]:
        return PortableCompressor

    def _get_attn_cls(self) -> type[Selector]:
        return Selector

    def _register_q_quant_warmup(self) -> None:
        warm_up.register_warmup(compile_queries)

    def _q_rope_quant(
        self,
        positions: torch.Tensor,
        q: torch.Tensor,
        rotary_emb: Any,
        indexer_weights: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        factor = self.softmax_scale * self.n_head**-0.5
        table = rotary_emb.cos_sin_cache
        return quantize_queries(positions, q, table, indexer_weights, factor)
