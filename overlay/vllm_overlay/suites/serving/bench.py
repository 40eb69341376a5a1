# SPDX-License-Identifier: Apache-2.0
"""`bench serve`: a real `vllm serve` with the overlay off and on, at fixed batches."""

import tempfile
from dataclasses import replace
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
    Texts,
    make_prompts,
)
from vllm_overlay.suites.serving.record import Case, Record, digest
from vllm_overlay.suites.serving.rounds import (
    WARM_UP_TOKENS,
    side_by_side,
    stopping_on_sigterm,
    time_in_turns,
    warm_up,
)

_LENGTHS = {"input_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS}


def bench(
    model: str,
    options: list[str],
    output: Path | None,
    batches: list[int] | None = None,
    rounds: int = ROUNDS,
    **traffic: Any,
) -> None:
    given = {name: value for name, value in traffic.items() if value is not None}
    if given and not batches:
        return whole_requests.bench(model, options, output, rounds, **traffic)
    if given.keys() - _LENGTHS:
        raise OverlayError(
            "--batch times a fixed batch, and takes only --input-tokens and "
            "--output-tokens. Use --users instead."
        )
    read, written = (_LENGTHS | given).values()
    if written < 2:
        raise OverlayError("one token has no time between tokens. Ask for two or more.")
    check_writable(output)
    current_merge()  # Report a broken patch set before loading a model.
    gpu = require_gpu()
    batches = sorted(set(batches or BATCHES))
    cases = [{"model": model, "batch": batch} | given for batch in batches]
    record = Record(output, "serve", gpu, digest(options, rounds), "token_us")
    with stopping_on_sigterm(), tempfile.TemporaryDirectory() as work:
        setup = Setup(model, options, batches[-1], Path(work))
        warming = WARM_UP_TOKENS + batches[-1] + 1
        longest = max(setup.longest, read + max(written, warming))
        setup = replace(setup, longest=longest, longest_uncached=longest)
        for arms in setup.shifts(free_memory(), list(ARMS)):
            if wanted := record.lacking(cases, arms, "moe_calls"):
                _measure(setup, arms, wanted, record, rounds)
    record.save()
    print(f"{gpu}, {model}, {read} tokens in and {written} out.")
    print(_describe(record, cases))


def _measure(
    setup: Setup, arms: list[str], cases: list[Case], record: Record, rounds: int
) -> None:
    with side_by_side(setup, arms) as servers:
        if setup.random_weights and "overlay" in servers:
            decisions = evidence.call_probe(servers["overlay"], "decisions")
            print(*decisions, sep="\n", flush=True)
        for case in record.lacking(cases, arms):
            record.add(case, _time(setup, servers, case, rounds))
        # Last, because the profiler can slow a process even after it has stopped.
        for case in cases:
            prompts = _prompts(setup, case)
            for arm, server in servers.items():
                calls = evidence.count_calls(server, setup.traces(arm), prompts)
                record.add(case, {arm: {"moe_calls": calls}})


def _prompts(setup: Setup, case: Case) -> Texts:
    length = (_LENGTHS | case)["input_tokens"]
    return make_prompts(case["batch"], setup.vocabulary, length)


def _time(
    setup: Setup, servers: dict[str, Server], case: Case, rounds: int
) -> dict[str, dict[str, float]]:
    prompts = _prompts(setup, case)
    outputs = {arm: warm_up(server, prompts) for arm, server in servers.items()}
    tokens = (_LENGTHS | case)["output_tokens"]
    figures = time_in_turns(servers, prompts, rounds, tokens)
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
