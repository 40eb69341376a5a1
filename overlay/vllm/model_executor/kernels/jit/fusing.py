# SPDX-License-Identifier: Apache-2.0
"""Let a kernel do its neighbour's work, while a CUDA graph is captured.

Each launch is recorded in full. It may then leave a note of its work, and the next call
may rewrite its node to do the work of both. The driver says whether that node is still
the stream's last, so no model's code has to promise that nothing lies between the two.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from vllm.model_executor.kernels.jit.kernels import Kernels

if TYPE_CHECKING:
    from vllm.model_executor.kernels.jit.nvrtc import Node

_Work = TypeVar("_Work")

# It counts a fusion by name. While this is None, nothing is fused.
count: Callable[[str], None] | None = None
_last: "tuple[Node, Any] | None" = None


@dataclass
class Launch:
    """One whose `Arguments` may change until its graph ends. It holds no tensor."""

    kernels: Kernels
    name: str
    grid: tuple[int, int]
    threads: int
    words: np.ndarray
    shared_bytes: int = 0
    node: "Node | None" = None

    def start(self, early: Iterable[torch.Tensor | None] = ()) -> None:
        given = self.name, self.grid, self.threads, self.words, self.shared_bytes
        self.node = self.kernels.program().launch(*given, early, self.node)

    def amend(self, **values: int) -> None:
        self.words = self.kernels.amended(self.words, **values)
        self.start()


class Addends(NamedTuple):
    """The work of a launch that can store the `total` of its two outputs as well."""

    launch: Launch
    first: torch.Tensor
    second: torch.Tensor
    # Allocated before the launch, so that it shares no memory with its scratch.
    total: torch.Tensor


class MakesKeys(ABC):
    """The work of a launch that can write its keys to a KV cache as well."""

    @abstractmethod
    def also_write(
        self,
        node: "Node",
        key: torch.Tensor,
        value: torch.Tensor,
        slots: torch.Tensor,
        cache: dict[str, object],
        scales: dict[str, object],
    ) -> bool:
        """The last two are as `decode_attention_write` takes them."""


def offer(node: "Node | None", work: object) -> None:
    """The work must hold its tensors, so that no later output takes their memory."""
    global _last
    _last = (node, work) if node and count else None


def last(kind: Callable[..., _Work]) -> "tuple[Node, _Work] | None":
    """The work that the stream's capture ends with, if it is of this kind."""
    is_found = _last and isinstance(_last[1], cast(type, kind)) and _last[0].is_last()
    return _last if is_found else None


def note_fused(name: str) -> None:
    offer(None, None)
    if count:
        count(name)


def try_sum(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor | None:
    """None leaves the addition to the caller."""
    if (found := last(Addends)) is None:
        return None
    launch, *outputs, total = found[1]
    if not any(
        all(map(is_same, outputs, n)) for n in ((first, second), (second, first))
    ):
        return None
    launch.amend(total=total.data_ptr())
    note_fused("shared sum")
    return total


def is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether both are the same dense matrix, but for how its columns are grouped."""
    return (
        (one.data_ptr(), one.dtype) == (other.data_ptr(), other.dtype)
        and (len(one), one.numel()) == (len(other), other.numel())
        and one.is_contiguous()
        and other.is_contiguous()
    )
