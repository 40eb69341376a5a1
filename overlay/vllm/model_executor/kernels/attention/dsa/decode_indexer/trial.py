# SPDX-License-Identifier: Apache-2.0
"""Decode steps on random keys, to compare the fused route with stock at start-up."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    HEAD_DIM,
    KEY_BYTES,
    PAGE_KEYS,
    Batch,
    Size,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.fused import run_fused
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layer import LayerInfo
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import MAX_KEYS
from vllm.model_executor.layers.sparse_attn_indexer import sparse_attn_indexer
from vllm.overlay.device import current_device
from vllm.platforms import current_platform
from vllm.utils import deep_gemm
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backends.mla.indexer import (
    DeepSeekV32IndexerDecodeMetadata,
    DeepseekV32IndexerMetadata,
)

_NAME = "trial.k_cache"
# Several times the L2, so that keys which are drawn from it come from memory.
POOL_PAGES = 1 << 15


def random_cache(device: str, block_keys: int = PAGE_KEYS) -> torch.Tensor:
    random = torch.Generator(device).manual_seed(0)
    count = POOL_PAGES * PAGE_KEYS // block_keys
    pages = _random_e4m3((count, block_keys * KEY_BYTES), random)
    scales = pages[:, block_keys * HEAD_DIM :].view(torch.float32)
    scales.uniform_(0.5, 1.5, generator=random)
    return pages.view(-1, block_keys, KEY_BYTES)


def _random_e4m3(shape: tuple[int, ...], random: torch.Generator) -> torch.Tensor:
    """As bytes. Without the exponent's top bit, none is a NaN."""
    values = torch.empty(shape, dtype=torch.uint8, device=random.device)
    return values.random_(256, generator=random).bitwise_and_(0xBF)


def step_metadata(
    lengths: torch.Tensor,
    table: torch.Tensor,
    flattens: bool,
    max_seq_len: int,
    block_keys: int = PAGE_KEYS,
) -> DeepseekV32IndexerMetadata:
    """As vLLM's builder lays out `lengths`, which has a row for each request."""
    requests, rows = lengths.shape
    grouped = lengths.view(-1, 1) if flattens else lengths
    schedule = grouped
    if current_platform.is_cuda():
        schedule = deep_gemm.get_paged_mqa_logits_metadata(
            grouped.clamp(min=0), block_keys, current_device().sms
        )
    decode = DeepSeekV32IndexerDecodeMetadata(
        table.repeat_interleave(rows, 0) if flattens else table,
        grouped,
        decode_lens=torch.full_like(grouped[:, 0], grouped.shape[1]),
        requires_padding=False,
        schedule_metadata=schedule,
        write_max_decode_len=rows,
    )
    return DeepseekV32IndexerMetadata(
        lengths.view(-1),
        max_seq_len,
        slot_mapping=lengths.view(-1),
        num_decodes=requests,
        num_decode_tokens=lengths.numel(),
        num_prefills=0,
        num_prefill_tokens=0,
        decode=decode,
    )


class Trial:
    """Every row has `size.keys`, in a call that has room for the layer's longest."""

    def __init__(
        self,
        info: LayerInfo,
        size: Size,
        cache: torch.Tensor,
        flattens: bool,
        seed: int,
    ) -> None:
        random = torch.Generator(cache.device).manual_seed(seed)
        count = size.requests * size.rows
        blocks = cdiv(info.max_keys, size.block_keys)
        with cache.device:
            queries = _random_e4m3((count, size.heads, HEAD_DIM), random)
            weights = torch.randn(
                count, size.heads, generator=random, dtype=torch.float32
            )
            lengths = torch.full((count,), size.keys, dtype=torch.int32)
            # A request's pages differ, or its scores would tie.
            order = torch.rand(size.requests, len(cache), generator=random).argsort()
            table = order[:, torch.arange(blocks) % len(cache)].int().contiguous()
            self.indices = torch.full((count, size.top_k), -1, dtype=torch.int32)
        self._max_keys = info.max_keys
        self._batch = Batch(
            replace(size, keys=min(info.max_keys, MAX_KEYS)),
            *(queries.view(torch.float8_e4m3fn), weights, lengths, table, cache),
        )
        longest = info.max_keys * info.tokens_per_key
        step = step_metadata(
            lengths.view(-1, size.rows), table, flattens, longest, size.block_keys
        )
        self._context = ForwardContext(
            {_NAME: SimpleNamespace(decode_indexer=LayerInfo(is_baseline=True))},
            attn_metadata={_NAME: step},
            slot_mapping={},
        )

    def fused(self) -> torch.Tensor:
        run_fused(self._batch, self.indices)
        return self.indices

    def stock(self) -> torch.Tensor:
        batch = self._batch
        with override_forward_context(self._context):
            sparse_attn_indexer(
                hidden_states=batch.weights,
                k_cache_prefix=_NAME,
                kv_cache=batch.cache,
                q_quant=batch.queries,
                q_scale=None,
                k=None,
                weights=batch.weights,
                quant_block_size=HEAD_DIM,
                scale_fmt="ue8m0",
                topk_tokens=batch.size.top_k,
                head_dim=HEAD_DIM,
                max_model_len=self._max_keys,
                total_seq_lens=self._max_keys,
                topk_indices_buffer=self.indices,
                skip_k_cache_insert=True,
                use_pcp=False,
                pcp_shard_decode_requests=False,
                dense_mha_metadata_layer_name="",
                skip_topk_buffer_clear=True,
            )
        return self.indices

    def overlap(self) -> float:
        """The least share of a row's keys that both select."""
        stock, fused = self.stock().clone(), self.fused()
        shares = (
            torch.isin(*row).float().mean() for row in zip(stock, fused, strict=True)
        )
        return float(min(shares))
