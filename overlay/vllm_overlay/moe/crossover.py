# SPDX-License-Identifier: Apache-2.0
"""Find the M at which the GEMV stops beating stock."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm_overlay.moe.workload import Workload

MIN_SPEEDUP = 1.03


@dataclass(frozen=True)
class Point:
    """The GEMV's speed-up at one M, on its worst route and less the noise."""

    num_tokens: int
    captured: float
    eager: float


def assured_speedup(stock: Sequence[float], gemv: Sequence[float]) -> float:
    """The speed-up that three rounds in four reach. A round times both in turn."""
    ratios = [a / b for a, b in zip(stock, gemv, strict=True)]
    return statistics.quantiles(ratios, n=4, method="inclusive")[0]


def measure_point(workload: "Workload", num_tokens: int) -> Point:
    from vllm_overlay.bench.timing import sample_captured, sample_eager
    from vllm_overlay.moe.inputs import ROUTES

    captured, eager = [], []
    for route in ROUTES:
        batches = workload.batches(num_tokens, route)
        if workload.verify(batches[0]) != "gemv":
            return Point(num_tokens, captured=1.0, eager=1.0)
        captured.append(assured_speedup(*sample_captured(workload.arms(batches))))
        eager.append(assured_speedup(*sample_eager(workload.arms(batches))))
    return Point(num_tokens, min(captured), min(eager))


def sweep(measure: Callable[[int], Point], largest: int) -> Iterator[Point]:
    """Every M, so those that graphs pad to as well, up to the first that loses."""
    for num_tokens in range(1, largest + 1):
        point = measure(num_tokens)
        yield point
        if not point.captured >= MIN_SPEEDUP:
            return


def bounds(points: Sequence[Point]) -> tuple[int, int]:
    """The largest eager M and captured M, up to which the GEMV always wins."""

    def last_win(speedups: Sequence[float]) -> int:
        wins = [speedup >= MIN_SPEEDUP for speedup in speedups]
        return [*wins, False].index(False)

    captured = last_win([point.captured for point in points])
    return min(last_win([point.eager for point in points]), captured), captured
