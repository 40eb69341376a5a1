# SPDX-License-Identifier: Apache-2.0
"""`bench serve`: a real `vllm serve` with the overlay off and on, at fixed batches."""

import tempfile
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness.gpu import free_memory, require_gpu
from vllm_overlay.harness.server import ARMS, Server
from vllm_overlay.suites.serving import evidence, whole_requests
from vllm_overlay.suites.serving.arms import Setup
from vllm_overlay.suites.serving.choices import BATCHES, ROUNDS
from vllm_overlay.suites.serving.client import (
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    make_prompts,
)
from vllm_overlay.suites.serving.record import Case, Record, digest
from vllm_overlay.suites.serving.rounds import (
    side_by_side,
    stopping_on_sigterm,
    time_in_turns,
    warm_up,
)


def bench(
    model: str,
    options: list[str],
    output: Path | None,
    batches: list[int] | None = None,
    rounds: int = ROUNDS,
    **traffic: Any,
) -> None:
    if any(value is not None for value in traffic.values()):
        if batches:
            raise OverlayError(
                "--batch times a fixed batch, and takes no options of whole requests. "
                "Use --users instead."
            )
        return whole_requests.bench(model, options, output, rounds, **traffic)
    check_writable(output)
    current_merge()  # Report a broken patch set before loading a model.
    gpu = require_gpu()
    batches = sorted(set(batches or BATCHES))
    cases = [{"model": model, "batch": batch} for batch in batches]
    record = Record(output, "serve", gpu, digest(options, rounds), "token_us")
    with stopping_on_sigterm(), tempfile.TemporaryDirectory() as work:
        setup = Setup(model, options, batches[-1], Path(work))
        for arms in setup.shifts(free_memory(), list(ARMS)):
            if wanted := record.lacking(cases, arms, "moe_calls"):
                _measure(setup, arms, wanted, record, rounds)
    record.save()
    print(f"{gpu}, {model}, {PROMPT_TOKENS} tokens in and {OUTPUT_TOKENS} out.")
    print(_describe(record, cases))


def _measure(
    setup: Setup, arms: list[str], cases: list[Case], record: Record, rounds: int
) -> None:
    with side_by_side(setup, arms) as servers:
        for case in record.lacking(cases, arms):
            record.add(case, _time(setup, servers, case["batch"], rounds))
        # Last, because the profiler can slow a process even after it has stopped.
        for case in cases:
            prompts = make_prompts(case["batch"], setup.vocabulary)
            for arm, server in servers.items():
                calls = evidence.count_calls(server, setup.traces(arm), prompts)
                record.add(case, {arm: {"moe_calls": calls}})


def _time(
    setup: Setup, servers: dict[str, Server], batch: int, rounds: int
) -> dict[str, dict[str, float]]:
    prompts = make_prompts(batch, setup.vocabulary)
    outputs = {arm: warm_up(server, prompts) for arm, server in servers.items()}
    figures = time_in_turns(servers, prompts, rounds)
    # Afterwards, so that both arms come to their timing in the same state. With drafts,
    # a step is not a token.
    if setup.random_weights and setup.model == setup.target and "overlay" in servers:
        texts = [a + b for a, b in zip(prompts, outputs["overlay"], strict=True)]
        experts = evidence.experts_touched(servers["overlay"], texts)
        floor = evidence.call_probe(servers["overlay"], "floor", str(experts))
        figures["overlay"] |= {"experts_touched": experts} | floor
    return figures


def _describe(record: Record, cases: list[Case]) -> str:
    lines = []
    for case in cases:
        stock = record.of(case)["stock"]
        floor = record.of(case)["overlay"].get("floor_us")
        for arm in ARMS:
            own = record.of(case)[arm]
            calls = (f"{count} {path}" for path, count in own["moe_calls"].items())
            gain = own["tokens_per_second"] / stock["tokens_per_second"] - 1
            lines.append(
                (
                    case["batch"],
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
