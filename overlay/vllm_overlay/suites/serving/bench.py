# SPDX-License-Identifier: Apache-2.0
"""`bench serve`: a real `vllm serve` with the overlay off and on."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vllm_overlay.core import launch
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness.gpu import free_memory, require_gpu
from vllm_overlay.harness.server import ARMS, Server
from vllm_overlay.suites.serving import evidence
from vllm_overlay.suites.serving.arms import Setup
from vllm_overlay.suites.serving.choices import ROUNDS
from vllm_overlay.suites.serving.client import (
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    Texts,
    make_prompts,
)
from vllm_overlay.suites.serving.record import Record
from vllm_overlay.suites.serving.rounds import (
    stopping_on_sigterm,
    time_in_turns,
    warm_up,
)

BATCHES = (1, 4, 16, 64)


def bench(
    model: str,
    options: list[str],
    output: Path | None,
    batches: list[int] | None = None,
    rounds: int = ROUNDS,
) -> None:
    check_writable(output)
    current_merge()  # Report a broken patch set before loading a model.
    gpu = require_gpu()
    batches = sorted(set(batches or BATCHES))
    record = Record(output, model, gpu, _digest(options, rounds))
    with stopping_on_sigterm(), tempfile.TemporaryDirectory() as work:
        setup = Setup(model, options, batches[-1], Path(work))
        for arms in setup.shifts(free_memory()):
            if wanted := record.lacking("moe_calls", batches, arms):
                _measure(setup, arms, wanted, record, rounds)
    record.save()
    print(f"{gpu}, {model}, {PROMPT_TOKENS} tokens in and {OUTPUT_TOKENS} out.")
    print(_describe(record, batches))


def _measure(
    setup: Setup, arms: list[str], batches: list[int], record: Record, rounds: int
) -> None:
    print(f"Starting the server for: {', '.join(arms)}.", flush=True)
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        servers = {arm: stack.enter_context(setup.start(arm)) for arm in arms}

        def on_all(job: Callable[[str], Any]) -> dict[str, Any]:
            return dict(zip(arms, pool.map(job, arms), strict=True))

        on_all(lambda arm: servers[arm].wait_until_ready())
        if setup.random_weights:
            on_all(lambda arm: evidence.call_probe(servers[arm], "spread_routing"))
        for batch in record.lacking("token_us", batches, arms):
            record.add(batch, _time(setup, servers, batch, rounds))
        # Last, because the profiler can slow a process even after it has stopped.
        for batch in batches:
            prompts = make_prompts(batch, setup.vocabulary)

            def prove(arm: str, prompts: Texts = prompts) -> dict[str, Any]:
                calls = evidence.count_calls(servers[arm], setup.traces(arm), prompts)
                return {"moe_calls": calls}

            record.add(batch, on_all(prove))


def _time(
    setup: Setup, servers: dict[str, Server], batch: int, rounds: int
) -> dict[str, dict[str, float]]:
    prompts = make_prompts(batch, setup.vocabulary)
    outputs = {arm: warm_up(server, prompts) for arm, server in servers.items()}
    figures = time_in_turns(servers, prompts, rounds)
    # Afterwards, so that both arms come to their timing in the same state.
    if setup.random_weights and "overlay" in servers:
        texts = [a + b for a, b in zip(prompts, outputs["overlay"], strict=True)]
        experts = evidence.experts_touched(servers["overlay"], texts)
        floor = evidence.call_probe(servers["overlay"], "floor", str(experts))
        figures["overlay"] |= {"experts_touched": experts} | floor
    return figures


def _digest(options: list[str], rounds: int) -> str:
    """Cover what a resumed run must share with the one that it continues."""
    variables = sorted(
        each for each in os.environ.items() if each[0].startswith("VLLM_")
    )
    launch.enable()
    from vllm import envs

    tables = getattr(envs, "VLLM_OVERLAY_MOE_TABLES_DIGEST", None)
    setup = (options, rounds, current_merge().digest, tables, variables)
    return hashlib.sha256(repr(setup).encode()).hexdigest()[:16]


def _describe(record: Record, batches: list[int]) -> str:
    lines = []
    for batch in batches:
        stock = record.figures[batch]["stock"]
        floor = record.figures[batch]["overlay"].get("floor_us")
        for arm in ARMS:
            own = record.figures[batch][arm]
            calls = (f"{count} {path}" for path, count in own["moe_calls"].items())
            gain = own["tokens_per_second"] / stock["tokens_per_second"] - 1
            lines.append(
                (
                    batch,
                    arm,
                    f"{own['tokens_per_second']:.1f}"
                    + ("" if own is stock else f" ({gain:+.1%})"),
                    f"{own['first_token_us'] / 1000:.1f}",
                    f"{own['token_us'] / 1000:.3f}",
                    own.get("gpu_busy_percent", ""),
                    f"{floor / own['token_us']:.0%}" if floor else "",
                    own.get("experts_touched", ""),
                    ", ".join(calls) or "another backend",
                )
            )
    header = (
        *("batch", "arm", "tokens a second", "first token, ms", "ms a token"),
        *("GPU busy, %", "of bandwidth", "experts a step"),
        f"MoE calls in a prefill and {evidence.PROFILED_STEPS} steps",
    )
    return format_table(header, lines)
