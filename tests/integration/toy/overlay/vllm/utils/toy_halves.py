# SPDX-License-Identifier: Apache-2.0
"""What `cdiv` calls."""

import vllm.envs as envs
from vllm.overlay.fast_path import Checks, predicate
from vllm.overlay.paths.toy_halves import PATH


@predicate
def why_not_model() -> Checks:
    yield envs.VLLM_OVERLAY_TOY_HALVES == "off", "VLLM_OVERLAY_TOY_HALVES is off"


@predicate
def why_not_call(a: object, b: object) -> Checks:
    yield type(a) is not int or type(b) is not int, "an operand is not an int"
    yield b != 2, "the divisor is not 2"


def try_cdiv(a: int, b: int) -> int | None:
    """Return the quotient, or None if stock has to compute it."""
    if reason := why_not_model() or why_not_call(a, b):
        PATH.report("stock", reason)
        return None
    PATH.count("shift")
    return (a + 1) >> 1
