# SPDX-License-Identifier: Apache-2.0
"""What a fast path offers the tuner: one kind of layer, and ways to compute it."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from vllm.overlay.device import OTHER_CAPABILITIES, OTHER_GPUS, current_device
from vllm.overlay.fast_path import FastPath
from vllm.overlay.reasons import Checks, Unsupported, failure
from vllm.overlay.timing import MIN_SPEEDUP, Calls

if TYPE_CHECKING:
    from vllm.model_executor.kernels.jit.kernels import Kernels

# By size, each candidate's speed-up over stock.
Speedups = dict[Any, list[float]]
WINS, LOSES = math.inf, 0.0
# Stock is this close to FP32 unless we misread a layout. FP8 activations give 0.05 in
# a MoE block.
STOCK_ERROR = 0.2
# Our error is at most this many times stock's, plus the output's rounding.
ERROR_RATIO, ROUNDING = 1.1, 2.0**-8
_Kind = TypeVar("_Kind")
_Layer = TypeVar("_Layer")


class Outputs(NamedTuple):
    """Of one input. An error is taken along the last dimension."""

    fp32: torch.Tensor
    stock: torch.Tensor
    ours: Iterable[torch.Tensor]
    # How many tokens, along the dimension before that, may fail.
    outliers: int = 0


class Tunable(ABC):
    """A subclass gives `outputs` and `attach`, and `arms` if it has `sizes`."""

    # A frozen value: all that decides which code the layers need.
    kind: Any
    candidates: Sequence[Any]
    # What is timed. With none, a candidate that is right serves.
    sizes: Sequence[Any] = ()
    # What a call that it serves counts. With none, calls report for themselves.
    route: str | None = None
    # In place of the fast path's own.
    otherwise: str | None = None
    # Whether it stays off where another rank has no such member.
    needs_every_rank = False
    # Says how the weights are stored by now, if a reload can change that.
    layout: Callable[[], object] | None = None

    @abstractmethod
    def attach(self, member: Any, speedups: Speedups | None) -> str | None:
        """Install what wins on all ranks, and say what that is. None means stock."""

    def outputs(self) -> Iterator[Outputs]:
        raise NotImplementedError

    def arms(self, size: Any) -> list[Calls]:
        """The calls to time: stock's, and then each candidate's."""
        raise NotImplementedError

    def overhead(self, size: Any) -> Calls:
        """What all arms have in common, which is taken off their times."""
        return ()

    def overlaps(self, size: Any) -> bool:
        """Whether its kernels start early in a step, where stock's would wait."""
        return False

    def is_eager(self, size: Any) -> bool:
        """Otherwise its calls are timed in CUDA graphs."""
        return False

    def kernels(self) -> Iterable["Kernels"]:
        """What to compile."""
        return self.candidates

    def backend(self) -> str:
        """Stock's code for these layers, if the kind does not settle that."""
        return ""

    def checks(self) -> Checks:
        """Every start runs them, which also loads the kernels before any graph does."""
        for fp32, stock, ours, outliers in self.outputs():
            error = errors(stock, fp32)
            yield (
                failures(error, STOCK_ERROR) > outliers,
                "vLLM's kernel does not give what the weights' layout implies",
            )
            for output in ours:
                limit = ERROR_RATIO * error + ROUNDING
                yield (
                    failures(errors(output, fp32), limit) > outliers,
                    "it is further from FP32 than vLLM's kernel",
                )

    def members(self) -> Iterable[Hashable]:
        """What ranks agree on. Name the layers if their kinds may differ by rank."""
        return [self.kind]

    def why_not_member(self, member: Any) -> str | None:
        return None

    def planned(self) -> Speedups | None:
        """What a setting or a table gives it, in place of any timing."""
        return None if self.sizes else {}

    def untimed(self) -> Speedups | None:
        """What it gets if a setting forbids timing. This may raise `Unsupported`."""
        return None


def checked(served: Iterable[int], some: Iterable[int]) -> Iterable[int]:
    """The sizes for `outputs`. On Hopper, the project's own tests cover the others."""
    return served if is_on_trial() else some


def is_on_trial() -> bool:
    """Whether the kernels serve a kind of GPU on which nobody has tested them."""
    is_other = current_device().capability in OTHER_CAPABILITIES
    return is_other and OTHER_GPUS.read() == "1"


def errors(output: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Relative, along the last dimension."""
    expected = expected.double()
    return (output - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


def failures(error: torch.Tensor, limit: torch.Tensor | float) -> int:
    """The number of tokens with any error above the limit, or NaN."""
    return int(torch.atleast_2d(~(error <= limit)).any(0).sum())


def winner(speedups: list[float]) -> int | None:
    """The best candidate's index, unless it gains less than noise may."""
    return speedups.index(max(speedups)) if max(speedups) >= MIN_SPEEDUP else None


def winning_run(speedups: dict[int, float], least: float = MIN_SPEEDUP) -> range:
    """The longest run of timed sizes that win, with the sizes between them."""
    runs = itertools.groupby(speedups, lambda size: speedups[size] >= least)
    best = max((list(run) for wins, run in runs if wins), key=len, default=None)
    return range(min(best), max(best) + 1) if best else range(0)


def by_kind(
    path: FastPath,
    modules: Iterable[Any],
    recognise: Callable[[Any], tuple[_Kind, _Layer]],
) -> dict[_Kind, list[_Layer]]:
    """`recognise` raises `Unsupported` for a layer that has to run stock."""
    kinds = defaultdict(list)
    for module in modules:
        try:
            kind, layer = recognise(module)
        # A layer of a form that nobody foresaw must not stop the server.
        except Exception as error:
            reason = failure("it cannot read the layer", error)
            is_foreseen = isinstance(error, Unsupported)
            path.report(path.otherwise, reason, "some layers", warn=not is_foreseen)
        else:
            kinds[kind].append(layer)
    return dict(kinds)
