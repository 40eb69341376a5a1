# SPDX-License-Identifier: Apache-2.0
"""Once the workers are warm, say which fast paths run, and insist on the required."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.overlay.fast_path import Decision
from vllm.overlay.paths import fast_paths
from vllm.overlay_envs import read_manifest

if TYPE_CHECKING:
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.worker.gpu_worker import Worker

logger = init_logger(__name__)

# One rank's, by the path's name.
Decisions = dict[str, list[Decision]]
# Of the engine in this process: for each path, whether it is on on each rank.
active_by_rank: dict[str, list[bool]] = {}
IDLE = "no call of this engine's steps takes it"
UNUSED = "it is not applied, or no part of this engine has a use for it"
# Each range of token counts that a fast path serves begins at one of these.
_TOKENS = (1, 2, 4, 8, 16, 24, 32)


@dataclass(frozen=True)
class State:
    name: str
    active: bool
    decisions: list[Decision]

    def row(self) -> str:
        """Its foremost decision. The log has a line for each."""
        own = [each for each in self.decisions if each.on == self.active]
        first = own[0]
        text = first.choice if self.active else first.reason or first.choice
        more = f" (and {len(own) - 1} more)" * (len(own) > 1)
        return f"  {self.name:<17} {'on' if self.active else 'off':<4} {text}{more}"

    def details(self) -> str:
        lines = (f"{each} {each.advice or ''}".rstrip() for each in self.decisions)
        return "\n    ".join([f"  {self.name}: off", *lines])


def report_readiness(executor: "Executor") -> None:
    ranks = _after_rehearsal(executor)
    states = combine(ranks)
    for name in ranks[0]:
        active_by_rank[name] = [_is_on(rank[name]) for rank in ranks]
    logger.info("The overlay's fast paths:\n%s", "\n".join(s.row() for s in states))
    require(states)


def _after_rehearsal(executor: "Executor") -> list[Decisions]:
    """A start without CUDA graphs may not have run a small step yet."""
    ranks: list[Decisions] = executor.collective_rpc(own_decisions)
    for tokens in _TOKENS:
        off = (own for rank in ranks for own in rank.values() if not _is_on(own))
        if not any(each.reason == IDLE for own in off for each in own):
            break
        config = executor.vllm_config
        # Such an engine cannot take a step without the others.
        if config.parallel_config.data_parallel_size > 1:
            if config.model_config.enforce_eager:
                ranks = executor.collective_rpc(_as_logged)
            break
        if tokens <= config.scheduler_config.max_num_batched_tokens:
            ranks = executor.collective_rpc(_after_a_step, args=(tokens,))
    return ranks


def own_decisions(_worker: object) -> Decisions:
    """With each decision off whose route has served no call."""
    return {
        path.name: [
            replace(each, on=False, reason=IDLE)
            if each.route and not path.calls[each.route]
            else each
            for each in path.decisions
        ]
        for path in fast_paths()
    }


def _is_on(decisions: list[Decision]) -> bool:
    return any(each.on for each in decisions)


def _as_logged(_worker: object) -> Decisions:
    return {path.name: list(path.decisions) for path in fast_paths()}


def _after_a_step(worker: "Worker", tokens: int) -> Decisions:
    worker.model_runner._dummy_run(tokens, skip_eplb=True)
    return own_decisions(worker)


def combine(ranks: Sequence[Decisions]) -> list[State]:
    """A path is active if every rank that has a use for it runs it somewhere.

    A pipeline stage may have no layer of its kind, and then it has decided nothing.
    """
    states = []
    for name in ranks[0]:
        deciding = {n: rank[name] for n, rank in enumerate(ranks) if rank[name]}
        off = [str(n) for n, own in deciding.items() if not _is_on(own)]
        every = dict.fromkeys(each for own in deciding.values() for each in own)
        found = sorted(every, key=lambda each: each.advice is None)
        if not deciding:
            found = [Decision(name, False, "off", reason=UNUSED)]
        elif 0 < len(off) < len(deciding):
            found.insert(0, Decision(name, False, f"off on rank {', '.join(off)}"))
        states.append(State(name, bool(deciding) and not off, found))
    return states


def require(states: list[State]) -> None:
    listed = os.environ.get("VLLM_OVERLAY_REQUIRE", "").split(",")
    names = {name.strip() for name in listed} - {""}
    known = [state.name for state in states]
    # Under the shim, the other names are patches that it has found to be applied.
    if not read_manifest() and (unknown := names.difference(known)):
        raise ValueError(
            f"VLLM_OVERLAY_REQUIRE names {', '.join(sorted(unknown))}, which is not a "
            f"fast path of this vLLM. Choose from {', '.join(known)}."
        )
    if off := [s.details() for s in states if s.name in names and not s.active]:
        raise RuntimeError(
            "VLLM_OVERLAY_REQUIRE names a fast path that does not run:\n"
            + "\n".join(off)
            + "\nRemove the cause, or take its name out of the variable."
        )
