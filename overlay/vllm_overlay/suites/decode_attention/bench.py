# SPDX-License-Identifier: Apache-2.0
"""`bench attention`: the cache write and attention of one layer in a decode step."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from vllm_overlay.core import launch
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import results
from vllm_overlay.harness.gpu import require_gpu

# Query heads, KV heads, their size, the sliding window, and whether there are sinks.
LAYERS = {
    "qwen3-30b": (32, 4, 128, None, False),
    "qwen3.5-35b": (16, 2, 256, None, False),
    "gpt-oss-20b": (64, 8, 64, None, True),
    "gpt-oss-20b, window": (64, 8, 64, 128, True),
}
TOKENS = (256, 4096, 32768, 131072)
BATCHES = (1, 4, 8)


def bench(output: Path | None) -> None:
    check_writable(output)
    launch.enable("decode-attention")
    gpu = require_gpu()
    rows = []
    for row in measure(gpu):
        rows.append(row)
        results.save(output, rows)
    print(f"{gpu}, microseconds a layer: stock → overlay, and the memory's floor.")
    print(describe(rows))


def measure(gpu: str) -> Iterator[results.Row]:
    from vllm_overlay.suites.decode_attention.inputs import Heads
    from vllm_overlay.suites.decode_attention.step import time_step

    for model, batch, tokens in itertools.product(LAYERS, BATCHES, TOKENS):
        if times := time_step(Heads(*LAYERS[model]), [tokens] * batch):
            stock, ours, floor = times
            case: dict[str, str | int] = {"model": model, "batch": batch}
            case["tokens"] = tokens
            details = {"floor_us": round(floor, 1)}
            yield results.Row("attention", case, gpu, stock, ours, details)


def describe(rows: list[results.Row]) -> str:
    groups = itertools.groupby(rows, lambda row: (row.case["model"], row.case["batch"]))
    lengths = dict.fromkeys(f"{row.case['tokens']} tokens" for row in rows)
    lines = ((*name, *map(results.with_floor, cells)) for name, cells in groups)
    return format_table(("layer", "batch", *lengths), lines)
