# SPDX-License-Identifier: Apache-2.0
"""Compare the patched planner's every output with the stock kernel's."""

from collections import Counter
from collections.abc import Iterable

from vllm_overlay.suites.msa_planner.case import Case
from vllm_overlay.suites.msa_planner.library import Planner

DIFFERENT = "DIFFERENT"
UNREPEATABLE = "stock differs from itself"


def compare(stock: Planner, patched: Planner, case: Case) -> str:
    """The path that made the same plan as stock, or one of the two constants."""
    # The adaptive planner's later phases depend on the order of their atomics.
    expected = [stock.run(case).outputs for _ in range(2 if case.splits < 0 else 1)]
    found = [patched.run(case) for _ in range(2)]
    if all(plan.outputs in expected for plan in found):
        return found[0].path
    return DIFFERENT if expected[0] == expected[-1] else UNREPEATABLE


def tally(stock: Planner, patched: Planner, cases: Iterable[Case]) -> Counter[str]:
    return Counter(compare(stock, patched, case) for case in cases)
