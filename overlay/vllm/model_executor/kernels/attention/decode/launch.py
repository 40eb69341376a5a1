# SPDX-License-Identifier: Apache-2.0
"""What both sets of kernels share: the cache write, and the calls that they take."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from vllm.model_executor.kernels.attention.decode.batch import Batch, plain_batch
from vllm.model_executor.kernels.jit import fusing
from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm.overlay.paths.decode_attention import PATH

if TYPE_CHECKING:
    from vllm.model_executor.kernels.attention.decode.batch import Backend, Metadata
    from vllm.model_executor.layers.attention import Attention

SIZES = (64, 128, 256)
FP8 = torch.float8_e4m3fn
NO_WINDOW = 1 << 29
# A lane has one request, and one more is past the last.
MOST_REQUESTS = 31
_TILE = 16


@dataclass(frozen=True)
class Heads:
    """One rank's, of one layer."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    size: int
    sinks: torch.dtype | None = None
    # The cache, and then the queries too, unless the backend takes those as they are.
    is_fp8: bool = False
    has_wide_queries: bool = False

    def __str__(self) -> str:
        cache = " in FP8" * self.is_fp8
        return f"{self.heads} heads of {self.size} on {self.kv_heads} KV heads{cache}"

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def cached(self) -> torch.dtype:
        return FP8 if self.is_fp8 else self.dtype

    @property
    def query(self) -> torch.dtype:
        return self.dtype if self.has_wide_queries else self.cached


@dataclass(frozen=True)
class Paged(Kernels):
    headers = ("layouts",)
    structs = "Arguments", "WriteArguments"
    shape: Heads
    sms: int
    # What a request has in the calls that these kernels are for.
    queries: int = 1

    @property
    @abstractmethod
    def route(self) -> str: ...

    @property
    @abstractmethod
    def rows(self) -> int:
        """Of a block's result."""

    @property
    @abstractmethod
    def warps(self) -> int: ...

    @property
    def shared_bytes(self) -> int:
        return 0

    @abstractmethod
    def blocks(self, tokens: int, requests: int) -> int | None:
        """For each KV head. None if the batch is too large."""

    @abstractmethod
    def own_arguments(
        self,
        layer: "Backend",
        module: "Attention",
        blocks: int,
        causal: bool,
    ) -> dict[str, object] | None:
        """None if they cannot take the call."""

    def constants(self) -> dict[str, object]:
        shape = self.shape
        return {
            **{
                "T": shape.dtype,
                "Kv": shape.cached,
                "Sink": shape.sinks or shape.dtype,
            },
            **{"kSize": shape.size, "kGroup": shape.group, "kWarps": self.warps},
        }

    def write(
        self,
        module: "Attention",
        key: torch.Tensor,
        value: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
    ) -> bool:
        """False leaves the call to stock."""
        shape = self.shape
        scales = self.scales(key_scales=module._k_scale, value_scales=module._v_scale)
        if not (
            scales
            and self._is_cache(cache)
            and all(
                self._has(each, shape.kv_heads, shape.dtype) for each in (key, value)
            )
            and (slots.dtype, slots.stride()) == (torch.int64, (1,))
        ):
            return False
        if last := fusing.last(fusing.MakesKeys):
            node, work = last
            if work.also_write(node, key, value, slots, _describe(cache), scales):
                return True
        arguments = self.pack(
            "WriteArguments",
            cache=_describe(cache),
            keys=key,
            values=value,
            key_stride=key.stride(0),
            value_stride=value.stride(0),
            slots=slots,
            **scales,
        )
        grid, threads = (len(slots), shape.kv_heads), max(shape.size // 4, 32)
        self.program().launch("decode_attention_write", grid, threads, arguments)
        return True

    def attend(
        self,
        layer: "Backend",
        module: "Attention",
        query: torch.Tensor,
        cache: torch.Tensor,
        batch: Batch,
        output: torch.Tensor,
    ) -> bool:
        """False leaves the call to stock.

        A graph may replay it on any lengths, and on any split of the tokens.
        """
        shape, tokens = self.shape, batch.tokens
        starts, pages = batch.query_starts, batch.pages
        if not (
            self._fits(batch)
            and (blocks := self.blocks(tokens, len(starts) - 1))
            and (own := self.own_arguments(layer, module, blocks, batch.is_causal))
            and self._suits(layer)
            and self._is_cache(cache)
            and self._has(query, shape.heads, shape.query)
            and self._has(output, shape.heads, shape.dtype)
        ):
            return False
        rows = shape.kv_heads * blocks * self.rows
        # Allocated on each call, so that a CUDA graph's pool owns it.
        results = output.new_empty(rows * (shape.size + 2), dtype=torch.float32)
        arguments = self.pack(
            cache=_describe(cache),
            queries=query,
            output=output,
            query_starts=starts,
            lengths=batch.lengths,
            pages=pages,
            query_stride=query.stride(0),
            output_stride=output.stride(0),
            pages_stride=pages.stride(0),
            tokens=tokens,
            requests=len(starts) - 1,
            scale=layer.scale,
            sinks=layer.sinks,
            sums=results,
            norms=results.data_ptr() + rows * shape.size * results.itemsize,
            **own,
        )
        # The step's metadata is older than any of the model's kernels.
        early = starts, batch.lengths, pages, layer.sinks
        launch, shared = self.program().launch, self.shared_bytes
        grid, threads = (blocks, shape.kv_heads), 32 * self.warps
        launch("decode_attention_attend", grid, threads, arguments, shared, early)
        grid, threads = (shape.heads, tokens), 2 * shape.size
        launch("decode_attention_combine", grid, threads, arguments, early=early)
        PATH.count(self.route)
        return True

    def scales(self, **tensors: torch.Tensor) -> dict[str, object] | None:
        """As arguments. None unless each has one value, or one for each KV head."""
        if not self.shape.is_fp8:
            return dict.fromkeys(tensors)
        if not all(
            each.dtype == torch.float32
            and each.numel() in (1, self.shape.kv_heads)
            and each.is_contiguous()
            for each in tensors.values()
        ):
            return None
        return {
            name: {"data": each, "stride": each.numel() > 1}
            for name, each in tensors.items()
        }

    def _suits(self, layer: "Backend") -> bool:
        """Stock reads these settings in each call, so they may have changed."""
        sinks = None if layer.sinks is None else layer.sinks.dtype
        return (
            sinks == self.shape.sinks
            and layer.alibi_slopes is None
            and not layer.logits_soft_cap
        )

    @staticmethod
    def _fits(batch: Batch) -> bool:
        integers = batch.query_starts, batch.lengths, batch.pages
        return (
            batch.tokens > 0
            and 0 < len(batch.query_starts) - 1 <= MOST_REQUESTS
            and all(n.dtype == torch.int32 and n.stride(-1) == 1 for n in integers)
        )

    def _is_cache(self, cache: torch.Tensor) -> bool:
        shape = self.shape
        return (
            cache.dtype in ((FP8, torch.uint8) if shape.is_fp8 else (shape.dtype,))
            and cache.ndim == 4
            and cache.shape[1::2] == (shape.kv_heads, 2 * shape.size)
            and cache.shape[2] % _TILE == 0
            and _is_aligned(cache)
        )

    def _has(self, tensor: torch.Tensor, heads: int, dtype: torch.dtype) -> bool:
        return (
            tensor.dtype == dtype
            and tensor.shape[1:] == (heads, self.shape.size)
            and (heads == 1 or tensor.stride(1) == self.shape.size)
            and _is_aligned(tensor)
        )


@dataclass(frozen=True)
class Chosen:
    """What a layer's patched lines call."""

    most_requests: dict[Paged, int]

    def write(
        self,
        module: "Attention",
        key: torch.Tensor,
        value: torch.Tensor,
        cache: torch.Tensor,
        slots: torch.Tensor,
    ) -> bool:
        return any(
            0 < slots.shape[0] <= most * kernels.queries
            and kernels.write(module, key, value, cache, slots)
            for kernels, most in self.most_requests.items()
        )

    def attend(
        self,
        layer: "Backend",
        module: "Attention",
        query: torch.Tensor,
        cache: torch.Tensor,
        metadata: "Metadata",
        output: torch.Tensor,
    ) -> bool:
        batch = plain_batch(metadata)
        return batch is not None and any(
            # Kernels for drafts have not been timed on single queries.
            min(kernels.queries, 2) <= batch.most_queries <= kernels.queries
            and batch.tokens <= most * batch.most_queries
            and kernels.attend(layer, module, query, cache, batch, output)
            for kernels, most in self.most_requests.items()
        )


def _is_aligned(tensor: torch.Tensor) -> bool:
    *outer, inner = tensor.stride()
    offsets = tensor.data_ptr(), *(stride * tensor.itemsize for stride in outer)
    return inner == 1 and not any(each % 16 for each in offsets)


def _describe(cache: torch.Tensor) -> dict[str, object]:
    names = "page_stride", "head_stride", "slot_stride"
    strides = zip(names, cache.stride(), strict=False)
    return dict(strides, data=cache, page_size=cache.shape[2])
