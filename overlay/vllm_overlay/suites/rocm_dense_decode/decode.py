# SPDX-License-Identifier: Apache-2.0
"""One decode step of a compressed attention layer on ROCm, dense and ragged.

The metadata builder and `_forward_decode` are vLLM's. The layer has only what decoding
reads: no weights, and no indexer.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from vllm.config import VllmConfig
from vllm.models.deepseek_v4.amd import dense_decode
from vllm.triton_utils import triton
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm_overlay.suites.deepseek_v4.inputs import (
    HEAD_DIM,
    NOPE_DIM,
    ROPE_DIM,
    random_cache,
    topk_row,
)
from vllm_overlay.suites.rocm_dense_decode.emulation import rocm_attention

rocm = rocm_attention()
BLOCK_SIZE, WINDOW = 256, 128


class Step:
    """The tensors that a model runner keeps in place from one step to the next."""

    def __init__(
        self,
        ratio: int,
        rows: int,
        device: str,
        heads: int = 16,
        topk: int = 512,
        max_length: int = 32768,
        layers: int = 1,
    ) -> None:
        self.ratio, self.rows, self.max_length = ratio, rows, max_length
        self._random = random = torch.Generator(device).manual_seed(0)
        blocks = rows * (max_length // BLOCK_SIZE)
        self.caches = [
            (
                random_cache(rows, WINDOW, random),
                random_cache(blocks, BLOCK_SIZE // ratio, random),
            )
            for _ in range(layers)
        ]
        with torch.device(device):
            self.q = torch.randn(rows, heads, HEAD_DIM, generator=random).bfloat16()
            self.sink = torch.randn(heads, generator=random)
            self.table = torch.randperm(blocks, generator=random).int().view(rows, -1)
            # Longer than the step, as vLLM's is.
            self.topk = torch.zeros(rows + 1, topk, dtype=torch.int32)
            self.starts = torch.arange(rows + 1, dtype=torch.int32)
            self.lengths = torch.zeros(rows, dtype=torch.int32)
            self.positions, self.slots = torch.zeros(2, rows, dtype=torch.int64)
            window = torch.arange(rows * WINDOW, dtype=torch.int32)
            self.window = rocm.DeepseekV4ROCMAiterSparseSWAMetadata(
                self.table,
                self.slots,
                WINDOW,
                is_valid_token=torch.zeros(rows, dtype=torch.bool),
                token_to_req_indices=torch.zeros(rows, dtype=torch.int32),
                decode_swa_indices=window.view(rows, 1, WINDOW),
                decode_swa_ragged_indices=window,
                decode_swa_ragged_indptr=self.starts * WINDOW,
                num_decodes=rows,
                num_decode_tokens=rows,
            )

    def fill(self, keys: Sequence[int | None], holes: bool = False) -> None:
        """Give each row this many compressed keys. None makes it padding."""
        for row, count in enumerate(keys):
            padded = count is None
            length = 0 if count is None else max(1, count * self.ratio)
            self.lengths[row], self.positions[row] = length, max(0, length - 1)
            self.slots[row] = -1 if padded else row
            self.window.is_valid_token[row] = not padded
            # A padded row has a sentinel for an id, and the last step's top-k.
            self.window.token_to_req_indices[row] = 1 << 20 if padded else row
            if count is not None:
                self.topk[row] = topk_row(
                    count, self.topk.shape[1], self._random, holes
                )
        self._longest = int(self.lengths.max())
        self._host_starts = self.starts.cpu()

    def common_metadata(self) -> CommonAttentionMetadata:
        return CommonAttentionMetadata(
            query_start_loc=self.starts,
            query_start_loc_cpu=self._host_starts,
            seq_lens=self.lengths,
            num_reqs=self.rows,
            num_actual_tokens=self.rows,
            max_query_len=1,
            max_seq_len=self._longest,
            block_table_tensor=self.table,
            slot_mapping=self.slots,
            positions=self.positions,
        )


class Layer:
    """With `ragged`, the predicate says no, and what runs is stock's code."""

    def __init__(self, step: Step, ragged: bool = False, aiter: bool = False) -> None:
        self._step, self._ragged = step, ragged
        self.attention = object.__new__(rocm.DeepseekV4ROCMAiterMLAAttention)
        vars(self.attention).update(
            compress_ratio=step.ratio,
            padded_heads=step.q.shape[1],
            topk_indices_buffer=step.topk,
            attn_sink=step.sink,
            scale=HEAD_DIM**-0.5,
            head_dim=HEAD_DIM,
            nope_head_dim=NOPE_DIM,
            rope_head_dim=ROPE_DIM,
            kv_cache_dtype="fp8_ds_mla",
            swa_cache_layer=SimpleNamespace(),
            rotary_emb=SimpleNamespace(cos_sin_cache=None),
            _has_foreign_kv_writer=False,
            _use_aiter_sparse_mla_decode=aiter,
        )
        config = VllmConfig()
        config.model_config = SimpleNamespace(
            max_model_len=step.max_length,
            hf_config=SimpleNamespace(index_topk=step.topk.shape[1]),
        )
        config.compilation_config.static_forward_context["layer"] = self.attention
        spec = MLAAttentionSpec(
            block_size=BLOCK_SIZE,
            num_kv_heads=1,
            head_size=HEAD_DIM,
            dtype=torch.uint8,
            tokens_per_state=step.ratio,
        )
        with self._choice():
            self.builder = rocm.DeepseekV4ROCMAiterMLASparseMetadataBuilder(
                spec, ["layer"], config, step.q.device
            )

    def build(self) -> Any:
        """The work that vLLM does once a step, outside any graph."""
        return self.builder.build(0, self._step.common_metadata())

    def decode(
        self, metadata: Any, adaptive: bool = False, layer: int = 0
    ) -> torch.Tensor:
        step = self._step
        self.attention.swa_cache_layer.kv_cache, cache = step.caches[layer]
        output = torch.empty_like(step.q)
        with self._choice():
            self.attention._forward_decode(
                step.q, None, cache, step.window, metadata, False, output, adaptive
            )
        return output

    def _choice(self) -> Any:
        if self._ragged:
            return mock.patch.object(dense_decode, "is_dense", lambda _: False)
        return nullcontext()


@contextmanager
def launches() -> Iterator[list[str]]:
    """Collect the names of the Triton kernels that are launched."""
    names: list[str] = []
    base = triton.runtime.KernelInterface
    prepare = base.__getitem__

    def record(kernel: Any, grid: Any) -> Any:
        names.append(kernel.fn.__name__)
        return prepare(kernel, grid)

    with mock.patch.object(base, "__getitem__", record):
        yield names
