# SPDX-License-Identifier: Apache-2.0
"""What a patch's suite tells `vllm-overlay explain`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

# What would remove a reason that several fast paths give, by a pattern in it.
_CHANGES = {
    r"(VLLM_OVERLAY_\w+|VLLM_BATCH_INVARIANT) is": r"Unset \1.",
    "Hopper": "Use a Hopper GPU, such as an H100 or an H200.",
    "NVIDIA": "Use an NVIDIA GPU.",
    "LoRA": "Leave out --enable-lora.",
    "batch invariance": "Unset VLLM_BATCH_INVARIANT.",
    "offloaded": "Leave out --cpu-offload-gb and --offload-group-size.",
    "EPLB|expert load balancing": "Leave out --enable-eplb.",
    "microbatching": "Leave out --enable-dbo and --ubatch-size.",
    "(data|pipeline|context).parallel": r"Use tensor parallelism, not \1 parallelism.",
    "FULL graph|graphs of their own": (
        "Leave out --enforce-eager, and keep vLLM's default cudagraph_mode."
    ),
}


@dataclass(frozen=True)
class Outlook:
    active: bool
    # Sentences: what runs, and why the rest does not.
    lines: list[str]
    # What would turn it on, if it is off.
    changes: list[str] = field(default_factory=list)
    # What a measurement should have in common with this case, most important first.
    like: dict[str, str] = field(default_factory=dict)


def from_decisions(
    decisions: Mapping[str, bool], changes: Mapping[str, str] = {}, **like: str
) -> Outlook:
    """From the lines that a fast path has logged. `changes` come before the common."""
    lines = list(decisions)
    if any(decisions.values()):
        return Outlook(True, lines, like=like)
    advice = (_change(line, changes) or _change(line, _CHANGES) for line in lines)
    return Outlook(False, lines, list(dict.fromkeys(filter(None, advice))))


def _change(line: str, changes: Mapping[str, str]) -> str | None:
    for pattern, change in changes.items():
        if found := re.search(pattern, line.partition(", because ")[2]):
            return found.expand(change)
    return None


def only_for(models: str) -> Outlook:
    return Outlook(False, [f"It is only for {models}."])
