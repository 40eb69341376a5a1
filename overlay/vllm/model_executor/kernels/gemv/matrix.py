# SPDX-License-Identifier: Apache-2.0
"""A stack of weight matrices where a backend keeps it, checked against its layout."""

from dataclasses import dataclass

import torch

from vllm.model_executor.kernels.gemv.layouts import (
    Layout,
    PerRow,
    Tensors,
)
from vllm.model_executor.kernels.jit.kernels import CPP_TYPES
from vllm.overlay.reasons import refuse_if


@dataclass(frozen=True)
class Stored:
    """All that the kernels are compiled for. Layers of a kind have equal ones."""

    layout: Layout
    row_scales: PerRow | None = None
    biases: PerRow | None = None

    def cpp(self) -> str:
        scales = self.row_scales.cpp() if self.row_scales else "Always<1>"
        biases = self.biases.cpp() if self.biases else "Always<0>"
        return f"Stored<{self.layout.cpp()}, {scales}, {biases}>"

    def sizes(self) -> tuple[int, ...]:
        """One matrix's bytes in each of the `Tensors`."""
        extras = self.row_scales, self.biases
        return *self.layout.sizes(), *(each.size if each else 0 for each in extras)


@dataclass(frozen=True, eq=False)
class Matrix:
    stored: Stored
    tensors: Tensors
    count: int = 1

    def __post_init__(self) -> None:
        named = self.tensors._asdict().items()
        for (name, tensor), size in zip(named, self.stored.sizes(), strict=True):
            refuse_if(
                (0 if tensor is None else tensor.nbytes) != self.count * size
                or (tensor is not None and not tensor.is_contiguous())
                or (tensor is not None and tensor.data_ptr() % 16),
                f"the {name.replace('_', ' ')} of {self.stored.layout.format} weights "
                "are not stored as expected",
            )

    def apply(self, x: torch.Tensor, index: int = 0) -> torch.Tensor:
        """One matrix's product with FP32 tokens, in FP32. This is slow."""
        one = Tensors._make(
            None
            if each is None
            else each.detach().view(self.count, -1)[index].view(torch.uint8)
            for each in self.tensors
        )
        # Not a matrix product, which torch may be set to round to TF32.
        weights = self.stored.layout.decode(one)[:, : x.shape[1]]
        y = torch.stack([(weights * token).sum(1) for token in x])
        if self.stored.row_scales and one.row_scales is not None:
            y *= self.stored.row_scales.decode(one.row_scales)
        if self.stored.biases and one.biases is not None:
            y += self.stored.biases.decode(one.biases)
        return y


def per_row(
    tensor: torch.Tensor | None, rows: int, count: int = 1, humming: bool = False
) -> PerRow | None:
    """Describe a scale or a bias for each row, or for each of `count` matrices."""
    if tensor is None:
        return None
    refuse_if(tensor.dtype not in CPP_TYPES, f"a scale or a bias is {tensor.dtype}")
    if tensor.numel() == count:
        return PerRow(tensor.dtype, 1)
    return PerRow(tensor.dtype, rows, humming)
