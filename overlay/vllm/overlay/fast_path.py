# SPDX-License-Identifier: Apache-2.0
"""Declare a fast path, and write the predicates that say why it does not apply."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, ParamSpec

from vllm.overlay.variables import Variable

# Pairs of a condition that rules a fast path out, and that condition in words.
Checks = Iterator[tuple[object, str]]
_Arguments = ParamSpec("_Arguments")
# Each is given a path's name whenever that path serves a call.
listeners: list[Callable[[str], None]] = []
# The weights have loaded; the KV cache exists; vLLM has tuned its own kernels. No graph
# that serves has been captured at any of these.
Stage = Literal["before_profiling", "before_warm_up", "before_capture"]


@dataclass(frozen=True)
class FastPath:
    # The name of its patch.
    name: str
    # What its log lines start with.
    title: str
    variables: tuple[Variable, ...] = ()
    # By stage, the full name of a function that takes the worker.
    prepare: dict[Stage, str] = field(default_factory=dict)
    # How often this process has taken each of its routes. Python counts, so a call
    # that a CUDA graph has captured counts once however often the graph replays.
    calls: Counter[str] = field(default_factory=Counter)
    # Each line that it has logged, and whether that one says that it runs.
    decisions: dict[str, bool] = field(default_factory=dict)
    # For a line that holds only once a call has been served, that call's route.
    promises: dict[str, str] = field(default_factory=dict)

    def count(self, route: str) -> None:
        """Note a call that it serves. To count one that it declines, use `calls`."""
        self.calls[route] += 1
        for listener in listeners:
            listener(self.name)

    def report(
        self,
        choice: str,
        because: str | None = None,
        of: object = None,
        on: bool | None = None,
        route: str | None = None,
    ) -> None:
        """Log "TITLE for OF: CHOICE, because REASON.", once for each distinct line.

        With a `route`, the path is on only if the engine's start-up takes that route.
        """
        subject = self.title if of is None else f"{self.title} for {of}"
        line = self.log(f"{subject}: {choice}", because, on=on)
        if route:
            self.promises[line] = route

    def log(
        self,
        text: str,
        because: str | None = None,
        warn: bool = False,
        on: bool | None = None,
    ) -> str:
        """Unless `on` says otherwise, a line with a reason is one for not running."""
        from vllm.logger import init_logger

        logger = init_logger(__name__)
        line = f"{text}, because {because}." if because else f"{text}."
        self.decisions[line] = not because if on is None else on
        (logger.warning_once if warn else logger.info_once)("%s", line)
        return line

    def decisions_in_force(self) -> dict[str, bool]:
        """`decisions`, with each line off whose route has served no call."""
        idle = (line for line, route in self.promises.items() if not self.calls[route])
        return self.decisions | dict.fromkeys(self.decisions.keys() & idle, False)


def predicate(checks: Callable[_Arguments, Checks]) -> Callable[_Arguments, str | None]:
    """Turn a generator of checks into a function that gives the first reason, or None.

    It stops at the first condition that holds, so a check may rely on those before it.
    """

    @functools.wraps(checks)
    def why_not(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> str | None:
        return next(
            (reason for holds, reason in checks(*args, **kwargs) if holds), None
        )

    return why_not


def unless(reason: str | None) -> tuple[object, str]:
    """Another predicate's result, as one check."""
    return reason is not None, reason or ""
