# SPDX-License-Identifier: Apache-2.0
"""A residual add and an RMSNorm, which a product's kernel can take as its prologue."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from vllm.model_executor.kernels.jit import fusing

if TYPE_CHECKING:
    from vllm.model_executor.kernels.jit.nvrtc import Node

# A block takes a token, and each thread eight columns.
MOST_COLUMNS = 8192


class RmsNorm(NamedTuple):
    """The fields of `struct RmsNorm`, which has the formula."""

    x: torch.Tensor
    addend: torch.Tensor | None
    residual: torch.Tensor
    weight: torch.Tensor
    normed: torch.Tensor
    summed: torch.Tensor
    epsilon: float
    offset: float

    @classmethod
    def of(
        cls,
        x: torch.Tensor,
        addend: torch.Tensor | None,
        residual: torch.Tensor,
        weight: torch.Tensor,
        epsilon: float,
        offset: float,
    ) -> "RmsNorm":
        """With new tensors for its outputs."""
        outputs = torch.empty_like(x), torch.empty_like(x)
        return cls(x, addend, residual, weight, *outputs, epsilon, offset)

    @classmethod
    def random(cls, like: torch.Tensor) -> "RmsNorm":
        """For a trial. The root mean square is a power of two.

        So a prologue rounds exactly as the norm by itself does.
        """
        random = torch.Generator().manual_seed(0)
        x, odd = torch.randint(-8, 9, (2, *like.shape), generator=random)
        residual = odd % 2 * 2 - 1 - x
        weight = torch.randn(like.shape[1], generator=random) / 4
        x, residual = (4 * x).to(like), (4 * residual).to(like)
        return cls.of(x, None, residual, weight.to(like), 0.0, 1.0)

    def exact(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Its outputs in FP32."""
        x = self.x if self.addend is None else self.x + self.addend
        summed = x.float() + self.residual
        weight = self.weight.float() + self.offset
        return torch.rms_norm(summed, x.shape[1:], weight, self.epsilon), summed


def norm_before(x: torch.Tensor) -> "tuple[Node, RmsNorm] | None":
    """The norm that made `x`, if the caller's kernel can take over its node."""
    if (found := fusing.last(RmsNorm)) is None:
        return None
    norm = found[1]
    return found if norm.addend is None and fusing.is_same(x, norm.normed) else None
