# SPDX-License-Identifier: Apache-2.0
"""Declare a fast path, and record what it decides."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from vllm.overlay.variables import Variable

# Each is given a path's name whenever that path serves a call.
listeners: list[Callable[[str], None]] = []
# The weights have loaded; the KV cache exists; vLLM has tuned its own kernels. No graph
# that serves has been captured at any of these.
Stage = Literal["before_profiling", "before_warm_up", "before_capture"]


@dataclass(frozen=True)
class Decision:
    """The log, the summary, the metrics and `explain` all render these."""

    title: str
    on: bool
    choice: str
    subject: str | None = None
    reason: str | None = None
    advice: str | None = None
    # If it has one, it is on only once a call has taken that route.
    route: str | None = None

    def __str__(self) -> str:
        subject = f" for {self.subject}" if self.subject else ""
        because = f", because {self.reason}" if self.reason else ""
        return f"{self.title}{subject}: {self.choice}{because}."


@dataclass(frozen=True)
class FastPath:
    # The name of its patch.
    name: str
    # What its log lines start with.
    title: str
    variables: tuple[Variable, ...] = ()
    # The models that have a use for it, as `explain` says.
    serves: str = "other models"
    # When the tuner runs for it, and the full name of its `tuner.Offer`.
    offer: tuple[Stage, str] | None = None
    # What the log says of a layer that the tuner leaves alone.
    otherwise: str = "stock"
    # How often this process has taken each of its routes. Python counts, so a call
    # that a CUDA graph has captured counts once however often the graph replays.
    calls: Counter[str] = field(default_factory=Counter)
    # An ordered set.
    decisions: dict[Decision, None] = field(default_factory=dict)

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
        warn: bool = False,
    ) -> None:
        """Unless `on` says otherwise, a decision with a reason is one not to run."""
        decision = Decision(
            self.title,
            not because if on is None else on,
            choice,
            None if of is None else str(of),
            because and str(because),
            getattr(because, "advice", None),
            route,
        )
        self.decisions[decision] = None
        _log(decision, warn)

    def note(self, text: str, of: object) -> None:
        """Log what decides nothing."""
        _log(Decision(self.title, False, text, str(of)))


def _log(decision: Decision, warn: bool = False) -> None:
    from vllm.logger import init_logger

    logger = init_logger(__name__)
    (logger.warning_once if warn else logger.info_once)("%s", str(decision))
