# SPDX-License-Identifier: Apache-2.0
"""`bench attention`: the cache write and attention of one layer in a decode step."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from vllm_overlay.harness import benchmark, results

# Query heads, KV heads, their size, the sliding window, and whether there are sinks.
LAYERS = {
    "qwen3-30b": (32, 4, 128, None, False),
    "qwen3.5-35b": (16, 2, 256, None, False),
    "gpt-oss-20b": (64, 8, 64, None, True),
    "gpt-oss-20b, window": (64, 8, 64, 128, True),
}
# Such a layer, whether its cache is FP8, and the queries of a request.
TILED = {
    "qwen3-30b, 3 drafts": (*LAYERS["qwen3-30b"], False, 4),
    "qwen3-30b, 15 drafts": (*LAYERS["qwen3-30b"], False, 16),
    "qwen3.5-35b, 3 drafts": (*LAYERS["qwen3.5-35b"], False, 4),
    "gpt-oss-20b, FP8": (*LAYERS["gpt-oss-20b"], True, 1),
    "gpt-oss-20b, FP8, 3 drafts": (*LAYERS["gpt-oss-20b"], True, 4),
    "qwen3-235b": (16, 1, 128, None, False, False, 1),
}
TOKENS = (256, 4096, 32768, 131072)
BATCHES = (1, 4, 8, 16)


def bench(output: Path | None) -> None:
    benchmark.run("decode-attention", output, measure, "microseconds a layer")


def measure(gpu: str) -> Iterator[results.Row]:
    from vllm_overlay.suites.decode_attention.inputs import Heads
    from vllm_overlay.suites.decode_attention.step import time_step

    cases = {name: (*layer, False, 1) for name, layer in LAYERS.items()} | TILED
    for model, batch, tokens in itertools.product(cases, BATCHES, TOKENS):
        heads, queries = Heads(*cases[model][:-1]), cases[model][-1]
        if times := time_step(heads, [tokens] * batch, queries):
            stock, ours, floor = times
            case = {"model": model, "batch": batch, "tokens": tokens}
            details = {"floor_us": round(floor, 1)}
            yield results.Row("attention", case, gpu, stock, ours, details)
