# SPDX-License-Identifier: Apache-2.0
"""A seeded decode step for vLLM's `SparseAttnIndexer`, and its FP32 oracle."""

import math
import os
from collections.abc import Sequence
from types import SimpleNamespace
from unittest import mock

import torch

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.attention.dsa.decode_indexer.trial import step_metadata
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadata
from vllm.v1.worker import workspace

HEADS, HEAD_DIM, PAGE_KEYS = 64, 128, 64
_FP8 = torch.float8_e4m3fn
_KEY_BYTES = HEAD_DIM + 4
NAME = "indexer.k_cache"
# Hopper's FP8 tensor cores, which stock uses too, add with fewer bits than FP32 has.
ROUNDING = 2e-3


def causal(tokens: int, rows: int, tokens_per_key: int = 4) -> list[int]:
    """The keys that each row of a request sees, if the last row sees `tokens`."""
    return [(tokens - back) // tokens_per_key for back in reversed(range(rows))]


class Step:
    """`lengths` has each request's rows, in keys. Unused parts of the cache are NaN."""

    def __init__(
        self,
        lengths: Sequence[Sequence[int]],
        device: str,
        top_k: int = 512,
        max_keys: int | None = None,
        layers: int = 1,
        tokens_per_key: int = 4,
        block_stride: int | None = None,
        heads: int = HEADS,
        block_keys: int = PAGE_KEYS,
    ) -> None:
        self.requests, self.rows = len(lengths), len(lengths[0])
        self.tokens_per_key, self.block_keys = tokens_per_key, block_keys
        block_stride = block_stride or block_keys * _KEY_BYTES + 192
        longest = [max(0, *request) for request in lengths]
        self.max_keys = max_keys or max(1, *longest)
        count = self.requests * self.rows
        random = torch.Generator(device).manual_seed(0)
        with torch.device(device):
            self.lengths = torch.tensor(lengths, dtype=torch.int32).view(-1)
            queries = torch.randn(count, heads, HEAD_DIM, generator=random)
            self.queries = queries.to(_FP8)
            self.weights = torch.randn(count, heads, generator=random)
            self.indices = torch.full((count, top_k), -2, dtype=torch.int32)
            self._fill_cache(longest, layers, block_stride, random)
        self._config = VllmConfig()
        k_cache = SimpleNamespace(prefix=NAME, kv_cache=self.cache)
        self._config.compilation_config.static_forward_context[NAME] = k_cache
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(torch.device(device))
        with set_current_vllm_config(self._config):
            self.layer = SparseAttnIndexer(
                *(k_cache, HEAD_DIM, "ue8m0", top_k, HEAD_DIM),
                *(self.max_keys, self.max_keys, self.indices),
                skip_k_cache_insert=True,
                compress_ratio=tokens_per_key,
                # So that a call is scoring and top-k alone.
                skip_topk_buffer_clear=True,
            )
        self.metadata = [self._metadata(table) for table in self.tables]

    def __call__(self, backend: str = "auto", layer: int = 0) -> torch.Tensor:
        with (
            mock.patch.dict(os.environ, VLLM_OVERLAY_INDEXER_BACKEND=backend),
            set_forward_context({NAME: self.metadata[layer]}, self._config),
        ):
            self.layer.forward_cuda(self.weights, self.queries, None, self.weights)
        return self.indices

    def scores(self, row: int, layer: int = 0) -> torch.Tensor:
        length = max(0, int(self.lengths[row]))
        blocks = self.tables[layer][
            row // self.rows, : cdiv(length, self.block_keys)
        ].long()
        keys = self.values.view(torch.uint8)[blocks].view(_FP8).flatten(0, 1)[:length]
        products = keys.float() @ self.queries[row].float().T
        scales = self.scales[blocks].flatten()[:length]
        return products.relu() @ self.weights[row] * scales

    def error(self, layer: int = 0) -> float:
        """The worst of `selection_error` over the rows of the last call."""
        rows = enumerate(self.indices)
        return max(selection_error(self.scores(n, layer), row) for n, row in rows)

    def _fill_cache(
        self, longest: list[int], layers: int, stride: int, random: torch.Generator
    ) -> None:
        pages = [cdiv(keys, self.block_keys) for keys in longest]
        blocks = 1 + layers * sum(pages)
        value_bytes = self.block_keys * HEAD_DIM
        # Layers share blocks, so a page is only part of one.
        memory = torch.empty(blocks, stride, dtype=torch.uint8)[
            :, : self.block_keys * _KEY_BYTES
        ]
        self.cache = memory.unflatten(1, (self.block_keys, -1))
        self.values = (
            memory[:, :value_bytes].view(_FP8).unflatten(1, (self.block_keys, -1))
        )
        self.scales = memory[:, value_bytes:].view(torch.float32)
        self.values.copy_(
            torch.randn(self.values.shape, dtype=torch.bfloat16, generator=random)
        )
        self.scales.copy_(0.5 + torch.rand(self.scales.shape, generator=random))
        free = iter(
            (1 + torch.randperm(blocks - 1, generator=random)).split(pages * layers)
        )
        shape = (layers, self.requests, cdiv(self.max_keys, self.block_keys))
        self.tables = torch.zeros(shape, dtype=torch.int32)
        stale = [(0, 0)]
        for table in self.tables:
            for row, keys in zip(table, longest, strict=True):
                own = row[: cdiv(keys, self.block_keys)].copy_(next(free))
                if keys % self.block_keys:
                    stale.append((int(own[-1]), keys % self.block_keys))
        for block, first in stale:
            self.values.view(torch.uint8)[block, first:] = 0x7F
            self.scales[block, first:] = math.nan

    def _metadata(self, table: torch.Tensor) -> DeepseekV32IndexerMetadata:
        """As vLLM's builder lays it out on Hopper, which flattens most row counts."""
        lengths = self.lengths.view(-1, self.rows)
        longest = self.max_keys * self.tokens_per_key
        flattens = self.rows not in (1, 2, 4)
        return step_metadata(lengths, table, flattens, longest, self.block_keys)


def selection_error(scores: torch.Tensor, indices: torch.Tensor) -> float:
    """By how many standard deviations a key left out beats a chosen one.

    Infinite unless the row has as many distinct keys as it can, followed by -1.
    """
    count = min(len(scores), len(indices))
    chosen, rest = indices[:count].long(), indices[count:]
    inside = (chosen >= 0) & (chosen < len(scores))
    if len(chosen[inside].unique()) != count or (rest != -1).any():
        return math.inf
    if count == len(scores):
        return 0.0
    excess = scores.index_fill(0, chosen, -math.inf).max() - scores[chosen].min()
    return 0.0 if excess <= 0 else float((excess / scores.std()).nan_to_num(math.inf))
