# SPDX-License-Identifier: Apache-2.0
"""One head's copy, and the two kernels that give logits from it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from vllm.model_executor.kernels.draft_head.layout import TiledInt4, encode
from vllm.model_executor.kernels.gemv.layouts import Tensors
from vllm.model_executor.kernels.gemv.linear_kernel import Kernel
from vllm.model_executor.kernels.gemv.matrix import Matrix, Stored
from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm.overlay.paths.draft_head import PATH

if TYPE_CHECKING:
    from vllm.model_executor.layers.vocab_parallel_embedding import (
        VocabParallelEmbedding,
    )

# The length of the shortlist: the largest rough logit of each segment is recomputed.
SEGMENTS = 256
_TILES_AT_ONCE = 256


@dataclass(frozen=True)
class Rescore(Kernels):
    """It is also the kind of a head."""

    file, headers = Path(__file__).with_name("rescore.cuh"), ("warp",)
    rows: int
    columns: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"N={self.rows} K={self.columns}"

    @property
    def stored(self) -> Stored:
        return Stored(TiledInt4(self.rows, self.columns))

    def constants(self) -> dict[str, object]:
        return {"T": self.dtype, "kColumns": self.columns, "kSegments": SEGMENTS}

    def takes(self, weights: torch.Tensor) -> bool:
        return (
            (*weights.shape, weights.dtype) == (self.rows, self.columns, self.dtype)
            and weights.is_contiguous()
            and weights.data_ptr() % 16 == 0
        )


class Shortlist:
    """A stale copy costs accepted drafts. It cannot change what the model answers."""

    def __init__(self, kind: Rescore, head: "VocabParallelEmbedding") -> None:
        self.kind, self.head = kind, head
        # By the number of tokens.
        self.kernels: dict[int, Kernel] = {}
        tiles, (values, scales, *_) = kind.rows // 16, kind.stored.sizes()
        self._values = head.weight.new_empty(
            (tiles, values // tiles), dtype=torch.uint8
        )
        self._scales = head.weight.new_empty(
            (tiles, scales // tiles // 2), dtype=torch.bfloat16
        )
        self.matrix = Matrix(kind.stored, Tensors(self._values, self._scales))
        self.refresh()

    @torch.inference_mode()
    def refresh(self) -> None:
        """In place, since graphs point at the copy."""
        if not self._is_readable(weights := self.head.weight):
            return
        for first in range(0, len(self._values), _TILES_AT_ONCE):
            tiles = slice(first, first + _TILES_AT_ONCE)
            rows = weights[16 * tiles.start : 16 * tiles.stop]
            self._values[tiles], self._scales[tiles] = encode(rows)

    def __call__(
        self, x: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor | None:
        """None leaves the call to stock."""
        if not (
            bias is None
            and not torch.compiler.is_compiling()
            and (x.shape[1:], x.dtype) == ((self.kind.columns,), self.kind.dtype)
            and (kernel := self.kernels.get(len(x)))
            and x.stride(1) == 1
            and (x.data_ptr() | x.stride(0) * x.itemsize) % 16 == 0
            and self._is_readable(self.head.weight)
        ):
            return None
        PATH.count("shortlist")
        return self.logits(kernel, x)

    def logits(self, kernel: Kernel, x: torch.Tensor) -> torch.Tensor:
        logits = kernel(self.matrix, x)
        arguments = self.kind.pack(
            x=x,
            weights=self.head.weight,
            logits=logits,
            x_stride=x.stride(0),
            logits_stride=logits.stride(0),
            rows=self.head.shard_indices.num_org_elements,
        )
        grid = SEGMENTS // 8, len(x)
        self.kind.program().launch("draft_head_rescore", grid, 256, arguments)
        return logits

    def _is_readable(self, weights: torch.Tensor) -> bool:
        return self.kind.takes(weights) and weights.device == self._values.device
