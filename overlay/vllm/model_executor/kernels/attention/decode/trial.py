# SPDX-License-Identifier: Apache-2.0
"""A seeded decode step for an attention layer, and its result in FP32."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch

from vllm.config import AttentionConfig, get_current_vllm_config
from vllm.model_executor.kernels.attention.decode.launch import FP8, NO_WINDOW
from vllm.overlay.tunable import errors
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionImpl,
    TritonAttentionMetadata,
    TritonAttentionMetadataBuilder,
)
from vllm.v1.kv_cache_interface import AttentionSpec

if TYPE_CHECKING:
    from vllm.model_executor.kernels.attention.decode.launch import Backend, Metadata

# Without these, Triton's kernel does not split the keys.
_SPLITS = (
    *("seq_threshold_3D", "num_par_softmax_segments"),
    *("softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum"),
)
# Of an FP8 cache. They differ, so that a mix-up shows.
_SCALES = {"q": 0.11, "k": 0.03, "v": 0.05}


@dataclass(frozen=True)
class Trial:
    layer: "Backend"
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    cache: torch.Tensor
    batch: "Metadata"
    slots: torch.Tensor
    # What vLLM's kernels ask of the module.
    module: SimpleNamespace

    @classmethod
    def make(
        cls,
        layer: "Backend",
        dtype: torch.dtype,
        device: torch.device | str,
        lengths: Sequence[int],
        queries: Sequence[int] | None = None,
        page_size: int = 16,
    ) -> "Trial":
        """By default a request has one new token. Its pages are scattered."""
        random = torch.Generator(device).manual_seed(0)

        def draw(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=random, device=device, dtype=dtype)

        def integers(values: object) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        queries = queries or [1] * len(lengths)
        counts = [cdiv(length, page_size) for length in lengths]
        order = torch.randperm(sum(counts), generator=random, device=device).int()
        pages = torch.nn.utils.rnn.pad_sequence(list(order.split(counts)), True)
        requests, new = integers(
            [
                (request, length - 1 - later)
                for request, length in enumerate(lengths)
                for later in reversed(range(queries[request]))
            ]
        ).T.long()
        slots = pages[requests, new // page_size] * page_size + new % page_size
        fields = dict(
            num_actual_tokens=len(new),
            max_query_len=max(queries),
            query_start_loc=integers([0, *itertools.accumulate(queries)]),
            max_seq_len=max(lengths),
            seq_lens=integers(lengths),
            block_table=pages,
        )
        batch = (
            TritonAttentionMetadata(**fields, **dict.fromkeys(_SPLITS), causal=True)
            if isinstance(layer, TritonAttentionImpl)
            else FlashAttentionMetadata(**fields, slot_mapping=slots)
        )
        heads, size = layer.num_kv_heads, layer.head_size
        # Scores that vary enough for a few keys to matter.
        query = draw(len(new), layer.num_heads, size) * 2 / layer.scale / size**0.5
        key, value = draw(2, len(new), heads, size)
        cache = draw(sum(counts), page_size, heads, 2 * size)
        module, is_fp8 = SimpleNamespace(), layer.kv_cache_dtype.startswith("fp8")
        for name, scale in (_SCALES if is_fp8 else dict.fromkeys("qkv", 1.0)).items():
            tensor = torch.tensor(scale, dtype=torch.float32, device=device)
            vars(module).update(
                {f"_{name}_scale": tensor, f"_{name}_scale_float": scale}
            )
        if is_fp8:
            query = _to_fp8(query / _SCALES["q"])
            cache = _to_fp8(cache / _SCALES["k"]).view(torch.uint8)
        return cls(
            layer, query, key, value, cache.transpose(1, 2), batch, slots, module
        )

    def as_in_a_graph(self) -> "Trial":
        """Plan stock's work, as vLLM does once a step outside the layers."""
        layer, batch = self.layer, self.batch
        if isinstance(layer, TritonAttentionImpl):
            return replace(self, batch=self._as_triton_builds_it())
        if layer.vllm_flash_attn_version != 3:
            return self
        splits = AttentionConfig().flash_attn_max_num_splits_for_cuda_graph
        batch.max_num_splits = splits
        batch.scheduler_metadata = fa_utils.get_scheduler_metadata(
            *(len(batch.seq_lens), batch.max_query_len, batch.max_seq_len),
            *(layer.num_heads, layer.num_kv_heads, layer.head_size, batch.seq_lens),
            qkv_dtype=self.query.dtype,
            cu_seqlens_q=batch.query_start_loc,
            page_size=self.cache.shape[2],
            causal=True,
            window_size=layer.sliding_window,
            num_splits=splits,
        )
        return self

    def _as_triton_builds_it(self) -> TritonAttentionMetadata:
        layer, batch, config = self.layer, self.batch, get_current_vllm_config()
        modules = config.compilation_config.static_forward_context
        names = [n for n in modules if getattr(modules[n], "impl", None) is layer]
        spec = AttentionSpec(
            block_size=self.cache.shape[2],
            num_kv_heads=layer.num_kv_heads,
            head_size=layer.head_size,
            dtype=self.cache.dtype,
        )
        common = CommonAttentionMetadata(
            query_start_loc=batch.query_start_loc,
            query_start_loc_cpu=batch.query_start_loc.cpu(),
            seq_lens=batch.seq_lens,
            num_reqs=len(batch.seq_lens),
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            block_table_tensor=batch.block_table,
            slot_mapping=self.slots,
        )
        builder = TritonAttentionMetadataBuilder(spec, names, config, self.cache.device)
        return builder.build(0, common)

    def run(self) -> torch.Tensor:
        """Write the cache and attend, as the layer does in a step."""
        new = self.key, self.value, self.cache
        self.layer.do_kv_cache_update(self.module, *new, self.slots)
        output = torch.empty_like(self.query, dtype=self.key.dtype)
        self.layer.forward(self.module, self.query, *new, self.batch, output)
        return output

    def error(self, output: torch.Tensor) -> float:
        """The largest for any token."""
        return float(errors(output.flatten(1), self.expected().flatten(1)).max())

    def expected(self) -> torch.Tensor:
        """In FP32, with the new keys written."""
        return torch.cat(list(map(self._expected, range(len(self.batch.seq_lens)))))

    def _expected(self, request: int) -> torch.Tensor:
        layer, batch, module = self.layer, self.batch, self.module
        tokens = slice(*batch.query_start_loc[request : request + 2].tolist())
        length = int(batch.seq_lens[request])
        pages = batch.block_table[request, : cdiv(length, self.cache.shape[2])]
        slots = self.cache[pages].view(self.query.dtype).float()
        # By KV head, key and column.
        keys, values = slots.transpose(0, 1).flatten(1, 2)[:, :length].chunk(2, 2)
        first = length - len(self.query[tokens])
        for cached, new, scale in (
            (keys, self.key, module._k_scale.view(-1, 1, 1)),
            (values, self.value, module._v_scale.view(-1, 1, 1)),
        ):
            stored = new[tokens].transpose(0, 1).float() / scale
            cached[:, first:] = _to_fp8(stored) if self.query.dtype == FP8 else stored
            cached *= scale
        reach = NO_WINDOW if layer.sliding_window[0] < 0 else layer.sliding_window[0]
        positions = torch.arange(length, device=keys.device)
        seen = slice(max(first - reach, 0), None)
        back = positions[first:, None, None, None] - positions[seen]
        # By token, KV head, head and key.
        query = self.query[tokens].float().unflatten(1, (len(keys), -1))
        query = query * module._q_scale.view(-1, 1, 1) * layer.scale
        scores = torch.einsum("tkhc,knc->tkhn", query, keys[:, seen])
        is_hidden = (back.abs() > reach) | ((back < 0) & batch.causal)
        scores.masked_fill_(is_hidden, -torch.inf)
        totals = scores.logsumexp(3, keepdim=True)
        if layer.sinks is not None:
            totals = totals.logaddexp(layer.sinks.float().view(len(keys), -1, 1))
        weights = (scores - totals).exp()
        return torch.einsum("tkhn,knc->tkhc", weights, values[:, seen]).flatten(1, 2)


def _to_fp8(values: torch.Tensor) -> torch.Tensor:
    largest = torch.finfo(FP8).max
    return values.clamp(-largest, largest).to(FP8)
