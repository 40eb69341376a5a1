# SPDX-License-Identifier: Apache-2.0
"""The shape of one rank's share of a MoE layer."""

from dataclasses import dataclass

# The edge of the square of weights that shares one scale.
SCALE_BLOCK = 128


@dataclass(frozen=True)
class MoEShape:
    experts: int
    intermediate: int
    hidden: int
    top_k: int

    @property
    def w1(self) -> tuple[int, int, int]:
        """Gate rows, then up rows."""
        return self.experts, 2 * self.intermediate, self.hidden

    @property
    def w2(self) -> tuple[int, int, int]:
        return self.experts, self.hidden, self.intermediate

    def __str__(self) -> str:
        return (
            f"E={self.experts} N={self.intermediate} K={self.hidden} top-k={self.top_k}"
        )


def scale_shape(weight: tuple[int, int, int]) -> tuple[int, int, int]:
    experts, rows, columns = weight
    return experts, rows // SCALE_BLOCK, columns // SCALE_BLOCK
