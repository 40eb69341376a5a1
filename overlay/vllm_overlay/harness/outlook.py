# SPDX-License-Identifier: Apache-2.0
"""What a patch's suite tells `vllm-overlay explain`."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.overlay.fast_path import FastPath
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


@dataclass(frozen=True)
class Outlook:
    active: bool
    # Sentences: what runs, and why the rest does not.
    lines: list[str]
    # What would turn it on, if it is off.
    changes: list[str] = field(default_factory=list)
    # What a measurement should have in common with this case, most important first.
    like: dict[str, str] = field(default_factory=dict)


def from_decisions(path: "FastPath", **like: str) -> Outlook:
    if not path.decisions:
        return only_for(path.serves)
    lines = list(dict.fromkeys(map(str, path.decisions)))
    if any(each.on for each in path.decisions):
        return Outlook(True, lines, like=like)
    advice = dict.fromkeys(each.advice for each in path.decisions if each.advice)
    return Outlook(False, lines, list(advice))


def foresee(path: "FastPath", runner: "GPUModelRunner") -> dict[Any, bool]:
    """Decide as the tuner would, without the card. By tunable: will it be timed?"""
    from vllm.overlay import lifecycle, tuner
    from vllm.overlay.reasons import Unsupported
    from vllm.overlay.reloads import models_of

    found = {}
    offer, engine = lifecycle.offer_of(path), (runner.vllm_config, models_of(runner))
    for tunable in (offer and tuner.offered(path, offer, *engine)) or ():
        try:
            speedups = tuner.known(path, tunable)
        except Unsupported as refusal:
            path.report(path.otherwise, refusal.reason, of=tunable.kind)
            continue
        found[tunable] = speedups is None
        if speedups is not None:
            for member in tunable.members():
                tuner.attach(path, tunable, member, speedups)
        elif tunable.route:
            path.report("wherever the first start finds it faster", of=tunable.kind)
    return found


def only_for(models: str) -> Outlook:
    return Outlook(False, [f"It is only for {models}."])
