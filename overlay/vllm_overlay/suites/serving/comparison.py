# SPDX-License-Identifier: Apache-2.0
"""How far two runs' predictions of one text differ, and whether that passes."""

import math
import statistics
from dataclasses import asdict, dataclass
from typing import Any

from vllm_overlay.core.output import format_table

TOLERANCE = 0.005
# The text's next token, and the log-probabilities of that and of the likeliest tokens.
Step = tuple[int, dict[int, float]]


@dataclass(frozen=True)
class Difference:
    perplexity: float
    kl_divergence: float
    top1_agreement: float

    @classmethod
    def of(cls, stock: list[Step], other: list[Step]) -> "Difference":
        pairs = [(a[1], b[1]) for a, b in zip(stock, other, strict=True)]
        return cls(
            _perplexity(other),
            statistics.fmean(_divergence(*pair) for pair in pairs),
            statistics.fmean(_likeliest(a) == _likeliest(b) for a, b in pairs),
        )


@dataclass(frozen=True)
class Phase:
    """Decoding or prefill. The control is stock at another batch size."""

    tokens: int
    stock_perplexity: float
    overlay: Difference
    control: Difference

    @classmethod
    def of(cls, stock: list[Step], ours: list[Step], control: list[Step]) -> "Phase":
        others = (Difference.of(stock, each) for each in (ours, control))
        return cls(len(stock), _perplexity(stock), *others)

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        ours = fields.pop("overlay")
        return fields | {"overlay_perplexity": ours.pop("perplexity")} | ours

    def change(self, other: Difference) -> float:
        return other.perplexity / self.stock_perplexity - 1


@dataclass(frozen=True)
class Comparison:
    decode: Phase
    prefill: Phase
    # How often Python took each route. A call in a CUDA graph counts once.
    fast_paths: dict[str, dict[str, int]]

    def failure(self) -> str | None:
        for name, phase in self._phases().items():
            if not abs(phase.change(phase.overlay)) <= TOLERANCE:
                reason = f"perplexity differs by more than {TOLERANCE:.1%} in {name}"
                if abs(phase.change(phase.control)) > TOLERANCE:
                    reason += ". So does the control's: run again with more --tokens"
                return reason
        return None if self.fast_paths else "no fast path ran, so this shows nothing"

    def __str__(self) -> str:
        def line(name: str, phase: Phase, arm: str) -> tuple[object, ...]:
            other: Difference = getattr(phase, arm)
            both = f"{phase.stock_perplexity:.4f} → {other.perplexity:.4f}"
            return (
                *(name, phase.tokens, arm, f"{both} ({phase.change(other):+.2%})"),
                *(f"{other.kl_divergence:.5f}", f"{other.top1_agreement:.2%}"),
            )

        lines = [
            line(name, phase, arm)
            for name, phase in self._phases().items()
            for arm in ("overlay", "control")
        ]
        header = (
            *("phase", "tokens", "stock against", "perplexity"),
            *("KL divergence, nats a token", "top-1 agreement"),
        )
        paths = (
            f"{name} ({', '.join(routes)})" for name, routes in self.fast_paths.items()
        )
        failure = self.failure()
        return (
            f"{format_table(header, lines)}\n"
            "The control is stock at another batch size, which shows the noise.\n"
            f"Fast paths that ran: {', '.join(paths) or 'none'}\n"
            + (f"Fail: {failure}." if failure else "Pass.")
        )

    def _phases(self) -> dict[str, Phase]:
        return {"decoding": self.decode, "prefill": self.prefill}


def _perplexity(steps: list[Step]) -> float:
    return math.exp(-statistics.fmean(logprobs[token] for token, logprobs in steps))


def _likeliest(logprobs: dict[int, float]) -> int:
    return max(sorted(logprobs), key=logprobs.__getitem__)


def _divergence(stock: dict[int, float], ours: dict[int, float]) -> float:
    """Over the tokens that both list, and all others as one."""
    pairs = [
        (math.exp(stock[n]), math.exp(ours[n])) for n in stock.keys() & ours.keys()
    ]
    # FP32 log-probabilities leave a smaller rest to rounding.
    stock_rest, our_rest = (
        max(1 - sum(side), 1e-6) for side in zip(*pairs, strict=True)
    )
    pairs.append((stock_rest, our_rest))
    return sum(p * math.log(p / max(q, 1e-300)) for p, q in pairs if p)
