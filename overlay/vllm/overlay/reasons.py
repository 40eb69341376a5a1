# SPDX-License-Identifier: Apache-2.0
"""Why a fast path does not apply, and the predicates that find out."""

import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, Self

# A condition that rules a fast path out, that condition in words, and perhaps advice.
Checks = Iterator[tuple[object, str] | tuple[object, str, str]]
_Arguments = ParamSpec("_Arguments")


class Reason(str):
    """Words that follow "because"."""

    # A sentence that says what would remove it.
    advice: str | None

    def __new__(cls, text: str, advice: str | None = None) -> Self:
        reason = super().__new__(cls, text)
        reason.advice = advice or getattr(text, "advice", None)
        return reason


class Unsupported(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def predicate(checks: Callable[_Arguments, Checks]) -> Callable[_Arguments, str | None]:
    """Turn a generator of checks into a function that gives the first reason, or None.

    It stops at the first condition that holds, so a check may rely on those before it.
    """

    @functools.wraps(checks)
    def why_not(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> str | None:
        return next((Reason(*c[1:]) for c in checks(*args, **kwargs) if c[0]), None)

    return why_not


def unless(reason: str | None) -> tuple[object, str]:
    """Another predicate's result, as one check."""
    return reason is not None, reason or ""


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise Unsupported(reason)


def refuse_for(reason: str | None) -> None:
    """Given a predicate's result."""
    if reason:
        raise Unsupported(reason)


def failure(what: str, error: Exception) -> str:
    """An error that nobody foresaw, as a reason."""
    if isinstance(error, Unsupported):
        return error.reason
    return f"{what} ({type(error).__name__}: {error})"


def setting(variable: str, value: object) -> Reason:
    return Reason(f"{variable} is {value}", f"Unset {variable}.")


def use_tensor_parallelism(kind: str) -> str:
    return f"Use tensor parallelism, not {kind} parallelism."


def use_unquantized_cache(dtype: object) -> str:
    """Leaving the option out is not enough: a checkpoint may ask for FP8 itself."""
    return f"Pass --kv-cache-dtype {str(dtype).removeprefix('torch.')}."


USE_HOPPER = "Use a Hopper GPU, such as an H100 or an H200."
USE_DEFAULT_ATTENTION = "Leave out --attention-backend."
USE_GRAPHS = "Leave out --enforce-eager, and keep vLLM's default cudagraph_mode."
NOT_NVIDIA = Reason("the GPU is not NVIDIA's", "Use an NVIDIA GPU.")
NOT_16_BIT = Reason("the dtype is not 16-bit", "Pass --dtype bfloat16.")
LORA = Reason("LoRA is enabled", "Leave out --enable-lora.")
EPLB = Reason("EPLB is enabled", "Leave out --enable-eplb.")
MICROBATCHING = Reason(
    "microbatching is enabled", "Leave out --enable-dbo and --ubatch-size."
)
BATCH_INVARIANT = Reason("batch invariance is enabled", "Unset VLLM_BATCH_INVARIANT.")
OFFLOADED = Reason(
    "weights are offloaded", "Leave out --cpu-offload-gb and --offload-group-size."
)
