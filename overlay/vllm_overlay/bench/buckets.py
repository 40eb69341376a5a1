# SPDX-License-Identifier: Apache-2.0
"""`bench buckets`: the GPU time of DeepSeek-V4's decode step, overlay off and on."""

import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from vllm_overlay import launch
from vllm_overlay.bench import results
from vllm_overlay.bench.serving.arms import ARMS
from vllm_overlay.dsv4 import model
from vllm_overlay.dsv4.engine import Engine
from vllm_overlay.errors import OverlayError
from vllm_overlay.gpu import free_memory, require_gpu
from vllm_overlay.output import check_writable, format_table

# Tokens of context, and requests.
CASES = (
    *((1024, batch) for batch in (1, 4, 16, 32, 64)),
    *((tokens, 1) for tokens in (1900, 32668, 178479, 287077)),
)
_STEPS, _ROUNDS = 20, 3
_NEEDED_GIB = 70


def bench(output: Path | None) -> None:
    check_writable(output)
    launch.enable("context-buckets")
    gpu = require_gpu()
    if (free := free_memory() >> 30) < _NEEDED_GIB:
        raise OverlayError(
            f"the two engines take {_NEEDED_GIB} GiB, and the GPU has {free} free. Use "
            "an idle GPU of 80 GB or more."
        )
    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        print("Starting two engines of 43 layers. This takes minutes.", flush=True)
        engines = [stack.enter_context(start(Path(work), arm)) for arm in ARMS]
        rows = [measure(gpu, engines, *case) for case in CASES]
        rows[0].details["cost"] = engines[1]("bucket_cost")
    results.save(output, rows)
    print(f"{gpu}, GPU microseconds a decode step.")
    print(describe(rows))


def start(work: Path, arm: str) -> Engine:
    model.write_config(work / arm)
    return Engine(
        work / arm,
        work / f"{arm}.log",
        ARMS[arm],
        max_model_len=294912,
        max_num_seqs=max(batch for _, batch in CASES),
        kv_cache_memory_bytes=10 << 30,
        # Prefill is not timed, and its graphs would double the start.
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"},
    )


def measure(gpu: str, engines: list[Engine], tokens: int, batch: int) -> results.Row:
    prompts = [model.prompt(tokens, seed) for seed in range(batch)]
    # Side by side and untimed. Later rounds find the prompts in the prefix cache.
    for engine, answer in [(e, e.send("time_steps", prompts, _STEPS)) for e in engines]:
        engine.wait(answer)
    rounds = [
        [engine("time_steps", prompts, _STEPS) for engine in engines]
        for _ in range(_ROUNDS)
    ]
    stock, overlay = (
        statistics.median(us for us, _ in arm) for arm in zip(*rounds, strict=True)
    )
    print(f"{tokens} tokens, batch {batch}: {results.pair(stock, overlay)}", flush=True)
    case: dict[str, str | int] = {"tokens": tokens, "batch": batch}
    details = {"bound": rounds[-1][1][1], "routes": sorted(engines[1]("routes"))}
    return results.Row("buckets", case, gpu, stock, overlay, details)


def describe(rows: list[results.Row]) -> str:
    lines = (
        (
            row.case["tokens"],
            row.case["batch"],
            row.details["bound"] or "max_model_len",
            results.pair(row.stock_us, row.overlay_us),
            f"{1 - 1 / row.speedup:.1%}",
        )
        for row in rows
    )
    table = format_table(("tokens", "batch", "graph's bound", "a step", "saved"), lines)
    cost = "The {graphs} added graphs take {seconds} s and {mib} MiB to capture."
    return f"{table}\n\n{cost.format(**rows[0].details['cost'])}"
