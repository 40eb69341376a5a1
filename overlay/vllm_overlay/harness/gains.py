# SPDX-License-Identifier: Apache-2.0
"""Measured gains, which `explain` quotes. They ship with the package."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from vllm_overlay.harness.results import Row

# `vllm_overlay.commands.report` writes it from the saved rows.
FILE = Path(__file__).with_name("gains.json")
# The key of whole servers' gains. The other keys are patches.
SERVED = "served"


@dataclass(frozen=True)
class Gain:
    text: str
    model: str
    gpu: str | None
    vllm: str
    # The experts that it was measured on: their number, N, K and top-k.
    shape: Sequence[int] = ()
    # To compare with `Outlook.like`.
    like: dict[str, str] = field(default_factory=dict)


def gain_of(
    row: Row, text: str, model: str, shape: Sequence[int] = (), **like: str
) -> Gain:
    return Gain(text, model, row.gpu, row.details["vllm"], shape, like)


def render(gains: dict[str, list[Gain]]) -> bytes:
    lines = ",\n".join(
        f"  {json.dumps({'of': name} | asdict(gain))}"
        for name, own in gains.items()
        for gain in own
    )
    return f"[\n{lines}\n]\n".encode()


def nearest(
    of: str, like: dict[str, str], shape: Sequence[int], gpu: str
) -> Gain | None:
    """By `like`, then by the experts' shape, then by the card, and else the newest."""

    def distance(gain: Gain) -> tuple[object, ...]:
        unlike = [gain.like.get(name) != value for name, value in like.items()]
        return unlike, _apart(shape, gain), gain.gpu != gpu

    return min(_all(of), key=distance, default=None)


def alike(of: str, like: dict[str, str], shape: Sequence[int], gpu: str) -> Gain | None:
    """Only one from the same card that has all of `like`."""
    same = (g for g in _all(of) if g.gpu == gpu and like.items() <= g.like.items())
    return min(same, key=partial(_apart, shape), default=None)


def _apart(shape: Sequence[int], gain: Gain) -> float:
    sizes = zip(shape, gain.shape, strict=False)
    return sum(abs(math.log(own / other)) for own, other in sizes)


def _all(of: str) -> list[Gain]:
    records = json.loads(FILE.read_bytes())
    return [Gain(**each) for each in records if each.pop("of") == of]
