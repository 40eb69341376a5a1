# SPDX-License-Identifier: Apache-2.0
"""Find the M at which the GEMV stops beating stock, and where DeepGEMM does."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.suites.moe_dispatch.sizes import PREFILL_SIZES

if TYPE_CHECKING:
    from vllm_overlay.suites.moe_dispatch.workload import Workload

MIN_SPEEDUP = 1.03
_ROUNDS = 9
_CALLS = 16


@dataclass(frozen=True)
class Point:
    """The GEMV's speed-up at one M, on its worst route and less the noise."""

    num_tokens: int
    captured: float
    eager: float


def worse(a: Point, b: Point) -> Point:
    """The lower speed-ups of two measurements of one M."""
    return Point(a.num_tokens, min(a.captured, b.captured), min(a.eager, b.eager))


def assured_speedup(stock: Sequence[float], gemv: Sequence[float]) -> float:
    """The speed-up that three rounds in four reach. A round times both in turn."""
    if not all(0 < each < math.inf for each in (*stock, *gemv)):
        raise OverlayError(
            "the GPU's clock gave an impossible time, so this shape is not saved. Run "
            "this again on an idle GPU."
        )
    ratios = [a / b for a, b in zip(stock, gemv, strict=True)]
    return statistics.quantiles(ratios, n=4, method="inclusive")[0]


def measure_point(workload: "Workload", num_tokens: int) -> Point:
    from vllm_overlay.harness.timing import sample_captured, sample_eager
    from vllm_overlay.suites.moe_dispatch.inputs import ROUTES

    captured, eager = [], []
    for route in ROUTES:
        batches = workload.batches(num_tokens, route)[:_CALLS]
        if workload.verify(batches[0], workload.expected(num_tokens, route)) != "gemv":
            return Point(num_tokens, captured=1.0, eager=1.0)
        arms = workload.arms(batches)
        captured.append(assured_speedup(*sample_captured(arms, _ROUNDS)))
        eager.append(assured_speedup(*sample_eager(arms)))
    return Point(num_tokens, min(captured), min(eager))


def extra_host_time(workload: "Workload") -> float:
    """How many microseconds longer DeepGEMM takes to launch than stock does.

    Back-to-back calls hide this behind their GPU time. A prefill that waits for the
    host does not.
    """
    from vllm_overlay.harness.timing import sample_eager

    # So little GPU work that the host sets the pace.
    arms = workload.arms(workload.batches(PREFILL_SIZES[0], "hot"))
    stock, deep_gemm = map(statistics.median, sample_eager(arms))
    return max(0.0, deep_gemm - stock)


def measure_deep_gemm(workload: "Workload", num_tokens: int, host_us: float) -> float:
    """DeepGEMM's eager speed-up on its worst route, or on the first that it loses."""
    from vllm_overlay.harness.timing import sample_eager
    from vllm_overlay.suites.moe_dispatch.inputs import ROUTES

    worst = float("inf")
    for route in ROUTES:
        batches = workload.batches(num_tokens, route)
        expected = workload.expected(num_tokens, route)
        if workload.verify(batches[0], expected, eager=True) != "deepgemm":
            return 1.0
        stock, deep_gemm = sample_eager(workload.arms(batches))
        worst = min(worst, assured_speedup(stock, [us + host_us for us in deep_gemm]))
        if worst < MIN_SPEEDUP:
            break
    return worst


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


def winning_range(speedups: Mapping[int, float]) -> range:
    """The longest run of sizes that all win, and of equally long runs the last."""
    groups = groupby(sorted(speedups), lambda m: speedups[m] >= MIN_SPEEDUP)
    runs = [list(sizes) for wins, sizes in groups if wins]
    if not runs:
        return range(0)
    longest = max(reversed(runs), key=len)
    return range(longest[0], longest[-1] + 1)
