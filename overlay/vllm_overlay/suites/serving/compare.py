# SPDX-License-Identifier: Apache-2.0
"""`compare`: feed stock and the overlay the same text, one decode step at a time."""

import json
import math
import statistics
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from pydoc_data.topics import topics

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import check_writable, write_atomically
from vllm_overlay.core.text import MAX_BYTES, text_of
from vllm_overlay.harness import engine
from vllm_overlay.harness.gpu import require_gpu
from vllm_overlay.harness.server import ARMS

TOLERANCE = 0.005
# The text's next token, and the log-probabilities of that and of the likeliest tokens.
Step = tuple[int, dict[int, float]]


class Engine(engine.Engine):
    probe = f"{__package__}.compare_probe:Probe"


@dataclass(frozen=True)
class Comparison:
    tokens: int
    stock_perplexity: float
    overlay_perplexity: float
    kl_divergence: float
    top1_agreement: float
    # How often Python took each route. A call in a CUDA graph counts once.
    fast_paths: dict[str, dict[str, int]]

    @classmethod
    def of(
        cls, stock: list[Step], ours: list[Step], fast_paths: dict[str, dict[str, int]]
    ) -> "Comparison":
        pairs = [(a[1], b[1]) for a, b in zip(stock, ours, strict=True)]
        return cls(
            len(pairs),
            _perplexity(stock),
            _perplexity(ours),
            statistics.fmean(_divergence(*pair) for pair in pairs),
            statistics.fmean(_likeliest(a) == _likeliest(b) for a, b in pairs),
            fast_paths,
        )

    @property
    def change(self) -> float:
        return self.overlay_perplexity / self.stock_perplexity - 1

    def failure(self) -> str | None:
        if not abs(self.change) <= TOLERANCE:
            return f"perplexity differs by more than {TOLERANCE:.1%}"
        return None if self.fast_paths else "no fast path ran, so this shows nothing"

    def __str__(self) -> str:
        paths = (
            f"{name} ({', '.join(routes)})" for name, routes in self.fast_paths.items()
        )
        failure = self.failure()
        return (
            f"Tokens decoded: {self.tokens}\n"
            f"Perplexity: {self.stock_perplexity:.4f} on stock, "
            f"{self.overlay_perplexity:.4f} with the overlay ({self.change:+.2%})\n"
            f"KL divergence from stock: {self.kl_divergence:.5f} nats a token\n"
            f"Top-1 agreement: {self.top1_agreement:.2%}\n"
            f"Fast paths that ran: {', '.join(paths) or 'none'}\n"
            + (f"Fail: {failure}." if failure else "Pass.")
        )


def compare(
    model: str,
    text: Path | None,
    tokens: int,
    batch: int,
    output: Path | None,
    options: list[str],
) -> int:
    check_writable(output)
    words = _read(text) if text else "\n".join(topics.values())
    if not words.strip():
        raise OverlayError(f"{text} has no text. Give a file of some pages of prose.")
    current_merge()  # Report a broken patch set before loading a model.
    gpu = require_gpu()
    steps = {}
    for arm, variables in ARMS.items():  # In turn, so that each has the whole GPU.
        print(f"Starting {model} on {arm}.", flush=True)
        with tempfile.TemporaryDirectory() as work:
            log = Path(work, f"{arm}.log")
            with Engine(Path(model), log, variables, words=options) as running:
                steps[arm], paths = running("decode", words, tokens, batch)
    result = Comparison.of(steps["stock"], steps["overlay"], paths)
    if output:
        fields = {"model": model, "gpu": gpu, "batch": batch, **asdict(result)}
        fields["passed"] = result.failure() is None
        write_atomically(output, f"{json.dumps(fields, indent=2)}\n".encode())
    print(result)
    return 1 if result.failure() else 0


def _read(path: Path) -> str:
    """Its start, which is more than any run decodes."""
    with path.open("rb") as file:
        words = text_of(file.read(MAX_BYTES))
        if file.read(1):  # A character may have been cut in two.
            words = words[:-4]
    try:
        words.encode()
    except UnicodeError:
        raise OverlayError(f"{path} is not UTF-8. Save it in that encoding.") from None
    return words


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
