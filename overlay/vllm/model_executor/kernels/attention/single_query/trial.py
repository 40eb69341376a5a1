# SPDX-License-Identifier: Apache-2.0
"""A seeded decode step for an attention layer, and its result in FP32."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from vllm.overlay.tunable import errors
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionImpl,
    FlashAttentionMetadata,
)


@dataclass(frozen=True)
class Trial:
    layer: FlashAttentionImpl
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    cache: torch.Tensor
    batch: FlashAttentionMetadata
    # What vLLM's kernels ask of the module.
    scales: SimpleNamespace

    @classmethod
    def make(
        cls,
        layer: FlashAttentionImpl,
        dtype: torch.dtype,
        device: torch.device | str,
        lengths: Sequence[int],
        page_size: int = 16,
    ) -> "Trial":
        """Each request has one new token, and its pages are scattered."""
        random = torch.Generator(device).manual_seed(0)

        def draw(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=random, device=device, dtype=dtype)

        counts = [cdiv(length, page_size) for length in lengths]
        order = torch.randperm(sum(counts), generator=random, device=device).int()
        pages = torch.nn.utils.rnn.pad_sequence(list(order.split(counts)), True)
        ends = torch.tensor(lengths, dtype=torch.int32, device=device)
        last = ends.long() - 1
        slots = pages.gather(1, last[:, None] // page_size)[:, 0].long() * page_size
        starts = torch.arange(len(lengths) + 1, dtype=torch.int32, device=device)
        batch = FlashAttentionMetadata(
            num_actual_tokens=len(lengths),
            max_query_len=1,
            query_start_loc=starts,
            max_seq_len=max(lengths),
            seq_lens=ends,
            block_table=pages,
            slot_mapping=slots + last % page_size,
        )
        heads, size = layer.num_kv_heads, layer.head_size
        # Scores that vary enough for a few keys to matter.
        query = draw(len(lengths), layer.num_heads, size) * 2 / layer.scale / size**0.5
        key, value = draw(2, len(lengths), heads, size)
        cache = draw(sum(counts), page_size, heads, 2 * size).transpose(1, 2)
        one = torch.ones((), dtype=torch.float32, device=device)
        scales = SimpleNamespace(_q_scale=one, _k_scale=one, _v_scale=one)
        scales._q_scale_float = scales._k_scale_float = scales._v_scale_float = 1.0
        return cls(layer, query, key, value, cache, batch, scales)

    def run(self) -> torch.Tensor:
        """Write the cache and attend, as the layer does in a step."""
        new = self.key, self.value, self.cache
        self.layer.do_kv_cache_update(self.scales, *new, self.batch.slot_mapping)
        output = torch.empty_like(self.query)
        self.layer.forward(self.scales, self.query, *new, self.batch, output)
        return output

    def error(self, output: torch.Tensor) -> float:
        """The largest for any token."""
        return float(errors(output.flatten(1), self.expected().flatten(1)).max())

    def expected(self) -> torch.Tensor:
        """In FP32, with the new keys written."""
        return torch.stack(list(map(self._expected, range(len(self.query)))))

    def _expected(self, token: int) -> torch.Tensor:
        layer, length = self.layer, int(self.batch.seq_lens[token])
        pages = self.batch.block_table[token, : cdiv(length, self.cache.shape[2])]
        slots = self.cache[pages].transpose(0, 1).flatten(1, 2)[:, :length].float()
        slots[:, -1] = torch.cat([self.key[token], self.value[token]], 1)
        keys, values = slots[:, -1 - layer.sliding_window[0] :].chunk(2, 2)
        query = self.query[token].float().view(len(keys), -1, layer.head_size)
        scores = query @ keys.mT * layer.scale
        totals = scores.logsumexp(2, keepdim=True)
        if layer.sinks is not None:
            totals = totals.logaddexp(layer.sinks.float().view_as(totals))
        return ((scores - totals).exp() @ values).flatten(0, 1)
