# SPDX-License-Identifier: Apache-2.0
"""Send a batch of requests at once, and time the tokens as they come back."""

import random
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.server import Server

PROMPT_TOKENS = 4096
OUTPUT_TOKENS = 1024
Texts = list[list[int]]


@dataclass(frozen=True)
class Timing:
    """Of the batch as a whole, and as the mean over its requests."""

    tokens_per_second: float
    first_token_us: float
    token_us: float


def make_prompts(batch: int, vocabulary: int, length: int = PROMPT_TOKENS) -> Texts:
    """Those of other lengths begin differently, so none is in the prefix cache."""
    generator = random.Random(length)
    return [generator.choices(range(vocabulary), k=length) for _ in range(batch)]


def complete(
    server: Server, prompts: Texts, tokens: int, seed: int = 0
) -> tuple[Texts, Timing]:
    """Return what followed each prompt. Anything but exactly `tokens` is an error.

    Where acceptance is synthetic, the seed decides which drafts are accepted.
    """
    request = {
        "prompt": prompts,
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0,
        "seed": seed,
        "return_token_ids": True,
        "stream_options": {"include_usage": True},
    }
    outputs: Texts = [[] for _ in prompts]
    arrivals: dict[int, list[float]] = defaultdict(list)
    read = 0
    start = time.perf_counter()
    for event in server.stream("/v1/completions", request):
        now = time.perf_counter() - start
        for choice in event["choices"]:
            new = choice.get("token_ids") or []
            outputs[choice["index"]] += new
            arrivals[choice["index"]] += [now] * len(new)
        if event.get("usage"):
            read = event["usage"]["prompt_tokens"]

    sent, lengths = sum(map(len, prompts)), {len(output) for output in outputs}
    if read != sent or lengths != {tokens}:
        raise OverlayError(
            f"sent {sent} tokens and asked for {tokens} a request; the server read "
            f"{read} and wrote as few as {min(lengths)}. Remove options that limit "
            "the prompt or the output."
        )
    return outputs, summarise(list(arrivals.values()))


def summarise(arrivals: list[list[float]]) -> Timing:
    """Each request gives the seconds from the start at which its tokens came."""
    per_token = ((each[-1] - each[0]) / max(1, len(each) - 1) for each in arrivals)
    return Timing(
        sum(map(len, arrivals)) / max(each[-1] for each in arrivals),
        1e6 * statistics.mean(each[0] for each in arrivals),
        1e6 * statistics.mean(per_token),
    )
