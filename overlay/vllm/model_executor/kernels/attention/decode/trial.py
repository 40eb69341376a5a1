# SPDX-License-Identifier: Apache-2.0
"""A seeded decode step for an attention layer, and its result in FP32."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING

import torch

from vllm.model_executor.kernels.attention.decode import stock
from vllm.model_executor.kernels.attention.decode.launch import FP8, NO_WINDOW
from vllm.overlay.tunable import errors
from vllm.utils.math_utils import cdiv

if TYPE_CHECKING:
    from vllm.model_executor.kernels.attention.decode.batch import Backend, Metadata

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
    # What the layer gets in place of `batch`.
    planned: "Metadata | None" = None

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
        batch = stock.unplanned(
            layer,
            slots,
            num_actual_tokens=len(new),
            max_query_len=max(queries),
            query_start_loc=integers([0, *itertools.accumulate(queries)]),
            max_seq_len=max(lengths),
            seq_lens=integers(lengths),
            block_table=pages,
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
        if is_fp8 and layer.supports_quant_query_input:
            query = _to_fp8(query / _SCALES["q"])
        if is_fp8:
            cache = _to_fp8(cache / _SCALES["k"]).view(torch.uint8)
        return cls(
            layer, query, key, value, cache.transpose(1, 2), batch, slots, module
        )

    def run(self) -> torch.Tensor:
        """Write the cache and attend, as the layer does in a step."""
        new = self.key, self.value, self.cache
        self.layer.do_kv_cache_update(self.module, *new, self.slots)
        output = torch.empty_like(self.query, dtype=self.key.dtype)
        batch = self.planned or self.batch
        self.layer.forward(self.module, self.query, *new, batch, output)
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
        is_fp8 = self.cache.itemsize == 1
        slots = self.cache[pages].view(FP8 if is_fp8 else self.cache.dtype).float()
        # By KV head, key and column.
        keys, values = slots.transpose(0, 1).flatten(1, 2)[:, :length].chunk(2, 2)
        first = length - len(self.query[tokens])
        for cached, new, scale in (
            (keys, self.key, module._k_scale.view(-1, 1, 1)),
            (values, self.value, module._v_scale.view(-1, 1, 1)),
        ):
            stored = new[tokens].transpose(0, 1).float() / scale
            cached[:, first:] = _to_fp8(stored) if is_fp8 else stored
            cached *= scale
        reach = NO_WINDOW if layer.sliding_window[0] < 0 else layer.sliding_window[0]
        positions = torch.arange(length, device=keys.device)
        seen = slice(max(first - reach, 0), None)
        back = positions[first:, None, None, None] - positions[seen]
        # By token, KV head, head and key.
        query = self.query[tokens].float().unflatten(1, (len(keys), -1))
        if self.query.dtype == FP8:
            query = query * module._q_scale.view(-1, 1, 1)
        scores = torch.einsum("tkhc,knc->tkhn", query * layer.scale, keys[:, seen])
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
