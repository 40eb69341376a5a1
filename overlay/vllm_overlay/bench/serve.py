# SPDX-License-Identifier: Apache-2.0
"""`bench serve`: time per output token of a real `vllm serve`, off and on.

Both servers run at once and take turns, so the model must fit on the GPU twice.
"""

import gzip
import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from vllm_overlay import launch, models
from vllm_overlay.bench import results
from vllm_overlay.errors import OverlayError
from vllm_overlay.gpu import require_gpu
from vllm_overlay.merge import current_merge
from vllm_overlay.output import check_writable, format_table
from vllm_overlay.server import Server

PROMPT_TOKENS = 4096
OUTPUT_TOKENS = 1024
_REPEATS = 3
_PROFILED_STEPS = 8
_ARMS = {"stock": {"VLLM_OVERLAY_DISABLE": "all"}, "overlay": {}}
_OPTIONS = (
    "--max-model-len=8192",
    "--max-num-seqs=8",
    "--no-enable-prefix-caching",
    # A fixed size: memory profiling would count the other server's allocations.
    "--kv-cache-memory-bytes=2G",
    "--gpu-memory-utilization=0.3",
)


def bench(model: str, options: list[str], output: Path | None) -> None:
    check_writable(output)
    current_merge()  # Report a broken patch set before loading a model.
    gpu = require_gpu()
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        command = ["vllm", "serve", *_model_arguments(model, work), *_OPTIONS, *options]
        print("Starting a stock and an overlay server.", flush=True)
        servers = {
            arm: stack.enter_context(_start(arm, command, work)) for arm in _ARMS
        }
        for server in servers.values():
            server.wait_until_ready()
            _seconds_for(server, 64)

        samples: dict[str, list[float]] = {arm: [] for arm in servers}
        for _ in range(_REPEATS):
            for arm, server in servers.items():
                decode = _seconds_for(server, OUTPUT_TOKENS) - _seconds_for(server, 1)
                samples[arm].append(decode * 1e6 / (OUTPUT_TOKENS - 1))
                print(f"{arm}: {samples[arm][-1] / 1000:.3f} ms a token", flush=True)
        stock, overlay = (statistics.median(samples[arm]) for arm in _ARMS)
        row = results.Row("serve", {"model": model, "batch": 1}, gpu, stock, overlay)
        results.save(output, [row])

        # Last, because the profiler can slow a process even after it has stopped.
        lines = [
            (
                arm,
                f"{us / 1000:.3f}",
                f"{1e6 / us:.1f}",
                _gemvs(servers[arm], work / arm),
            )
            for arm, us in zip(_ARMS, (stock, overlay), strict=True)
        ]
    print(f"{gpu}, {model}, batch 1, {PROMPT_TOKENS} tokens in, {OUTPUT_TOKENS} out.")
    proof = f"GEMV calls in {_PROFILED_STEPS} steps"
    print(format_table(("arm", "ms a token", "tokens a second", proof), lines))
    print(f"Speed-up: {row.speedup:.3f}x")


def _model_arguments(model: str, work: Path) -> list[str]:
    if model not in models.DIMENSIONS:
        return [model]
    directory = work / model
    models.write_config(directory, models.DIMENSIONS[model])
    return [str(directory), "--load-format=dummy", "--skip-tokenizer-init"]


def _start(arm: str, command: list[str], work: Path) -> Server:
    profiler = {
        "profiler": "torch",
        "torch_profiler_dir": str(work / arm / "traces"),
        "torch_profiler_with_stack": False,
        "ignore_frontend": True,
    }
    return Server(
        [*command, f"--profiler-config={json.dumps(profiler)}"],
        launch.environment(VLLM_CACHE_ROOT=str(work / arm / "cache"), **_ARMS[arm]),
        work / f"{arm}.log",
    )


def _seconds_for(server: Server, tokens: int) -> float:
    request = {
        "prompt": random.Random(0).choices(range(256), k=PROMPT_TOKENS),
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0,
    }
    start = time.perf_counter()
    generated = server.post("/v1/completions", request)["usage"]["completion_tokens"]
    elapsed = time.perf_counter() - start
    if generated != tokens:
        raise OverlayError(
            f"asked for {tokens} tokens and got {generated}. Remove options that "
            "limit the output."
        )
    return elapsed


def _gemvs(server: Server, directory: Path) -> int:
    """Count the GEMV calls that the GPU ran while decoding, graph replays included."""
    server.post("/start_profile", {})
    _seconds_for(server, _PROFILED_STEPS + 1)
    server.post("/stop_profile", {})
    return sum(
        event.get("cat") == "kernel" and event["name"] == "moe_gemv_down"
        for trace in (directory / "traces").rglob("*.json.gz")
        for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    )
