# SPDX-License-Identifier: Apache-2.0
"""The Triton GEMV and DeepGEMM, as candidates that `calibrate` gives the tuner.

A layer takes them as its weights load, which is before a server's tuner runs. So their
results go into a table.
"""

from vllm.model_executor.layers.fused_moe.dispatch.table import Window
from vllm.overlay import tuner
from vllm.overlay.timing import DISTURBED, Calls, Stopwatch
from vllm.overlay.tunable import Tunable, winning_run
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.suites.moe_dispatch.inputs import ROUTES
from vllm_overlay.suites.moe_dispatch.sizes import MIN_SPEEDUP, PREFILL_SIZES
from vllm_overlay.suites.moe_dispatch.workload import Workload

# By M, the speed-up on the worst kind of routing.
Curve = dict[int, float]


class Route(Tunable):
    """A size is M, a kind of routing, and whether the calls are eager."""

    def __init__(self, workload: Workload, name: str) -> None:
        self.kind, self.candidates, self.workload = workload.shape, [name], workload

    def is_eager(self, size: tuple[int, str, bool]) -> bool:
        return size[2]

    def arms(self, size: tuple[int, str, bool]) -> list[Calls]:
        """Each size is checked before it is timed."""
        workload, (m, routing, is_eager) = self.workload, size
        batches = workload.batches(m, routing)[: 8 if is_eager else 16]
        taken = workload.verify(batches[0], workload.expected(m, routing), is_eager)
        stock, ours = workload.arms(batches)
        return [stock, ours if taken in self.candidates else stock]

    def attach(self, member: object, speedups: object) -> None:
        """The next server does that."""

    def speedup(self, m: int, is_eager: bool, extra_us: float = 0) -> float:
        times = (self.microseconds(m, routing, is_eager) for routing in ROUTES)
        return min(stock / (ours + extra_us) for stock, ours in times)

    def microseconds(self, m: int, routing: str, is_eager: bool) -> list[float]:
        times = tuner.microseconds(self, (m, routing, is_eager), watch := Stopwatch())
        if watch.is_disturbed:
            raise OverlayError(
                f"{DISTURBED}, so this shape is not saved. Use an idle GPU."
            )
        return times


def sweep_gemv(routes: list[Route], largest: int) -> tuple[Curve, Curve]:
    """Captured and eager, against every backend, for each M up to the first loss."""
    captured, eager = {}, {}
    for m in range(1, largest + 1):
        captured[m], eager[m] = (
            min(each.speedup(m, mode) for each in routes) for mode in (False, True)
        )
        if captured[m] < MIN_SPEEDUP:
            break
    return captured, eager


def sweep_deep_gemm(route: Route) -> Curve:
    """It also has to win back its longer launch, which back-to-back calls hide."""
    # So little GPU work that the host sets the pace.
    stock, ours = route.microseconds(PREFILL_SIZES[0], "hot", True)
    return {m: route.speedup(m, True, max(0, ours - stock)) for m in PREFILL_SIZES}


def window(captured: Curve, eager: Curve, deep_gemm: Curve) -> Window:
    """Of DeepGEMM's equally long runs of wins, it takes the last."""

    def last_win(curve: Curve) -> int:
        return [*(each >= MIN_SPEEDUP for each in curve.values()), False].index(False)

    prefills = winning_run(dict(reversed(deep_gemm.items())), MIN_SPEEDUP)
    return Window(
        min(last_win(eager), last_win(captured)), last_win(captured), prefills
    )
