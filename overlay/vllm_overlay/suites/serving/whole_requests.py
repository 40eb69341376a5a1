# SPDX-License-Identifier: Apache-2.0
"""`bench serve` for whole requests, which arrive as others finish."""

import gc
import json
import math
import shlex
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness.gpu import free_memory, require_gpu
from vllm_overlay.harness.server import ARMS, Server
from vllm_overlay.suites.serving import workloads
from vllm_overlay.suites.serving.arms import Setup
from vllm_overlay.suites.serving.choices import BUILT_IN, TUNED, USERS
from vllm_overlay.suites.serving.record import Case, Record, digest
from vllm_overlay.suites.serving.rounds import (
    WARM_UP_TOKENS,
    side_by_side,
    stopping_on_sigterm,
)
from vllm_overlay.suites.serving.workloads import Lengths, Workload

if TYPE_CHECKING:
    from vllm_overlay.suites.serving.traffic import Traffic

# By default a round has this many requests for each user, or lasts this long.
_REQUESTS_A_USER, _SECONDS, _MIN_REQUESTS = 4, 10, 8
# A built-in model's KV cache holds this many requests that arrive at a rate.
_AT_A_RATE = 64


def bench(
    model: str,
    options: list[str],
    output: Path | None,
    rounds: int,
    *,
    workload: list[str] | None,
    dataset: Path | None,
    input_tokens: int | None,
    output_tokens: int | None,
    cached_tokens: int | None,
    users: list[int] | None,
    rate: float | None,
    requests: int | None,
    tuned: str | None,
    **sampling: float | None,
) -> None:
    check_writable(output)
    if users and rate:
        raise OverlayError("--users and --rate both set the load. Give one of them.")
    if dataset and model in BUILT_IN:
        raise OverlayError(
            f"{model} has no tokenizer. Use --dataset with a checkpoint."
        )
    chosen = workloads.choose(
        workload, dataset, input_tokens, output_tokens, cached_tokens
    )
    tuning = _tuning(tuned, options)
    current_merge()  # Report a broken patch set before loading a model.
    gpu = require_gpu()
    identity = digest(options, rounds, tuning, requests, chosen)
    record = Record(output, "requests", gpu, identity, "request_us")
    arms = [*ARMS, "tuned"] if tuning else list(ARMS)
    loads = [None] if rate else sorted(set(users or USERS))
    with stopping_on_sigterm(), tempfile.TemporaryDirectory() as work:
        setup = Setup(model, options, loads[-1] or _AT_A_RATE, Path(work), tuned=tuning)
        setup = _sized(setup, chosen)
        plan = [
            _plan(setup, each, load, rate, requests, _sampling(sampling))
            for each in chosen
            for load in loads
        ]
        for shift in setup.shifts(free_memory(), arms):
            if left := [each for each in plan if record.lacking([each[0]], shift)]:
                with side_by_side(setup, shift) as servers:
                    for case, traffic in left:
                        record.add(case, _time(servers, case, traffic, rounds))
    record.save()
    print(
        f"{gpu}, {model}."
        + (f" Tuned stock has {shlex.join(tuning)}" if tuning else "")
    )
    print(_describe(record, [case for case, _ in plan]))


def _tuning(given: str | None, options: list[str]) -> list[str]:
    if given is not None:
        try:
            return shlex.split(given)
        except ValueError as error:
            raise OverlayError(f"--tuned: {error}. Quote it as for a shell.") from None
    names = {each.split("=")[0].split(".")[0].replace("_", "-") for each in options}
    if names & {"--compilation-config", "-cc", "--config"}:
        print(f"No tuned arm: {TUNED} could replace your options. Set it with --tuned.")
        return []
    return [TUNED]


def _sampling(settings: dict[str, float | None]) -> dict[str, float]:
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import SamplingParams

    given = {name: value for name, value in settings.items() if value is not None}
    if given.keys() & {"top_p", "top_k"}:  # Greedy sampling would ignore them.
        given = {"temperature": 1.0} | given
    try:
        SamplingParams(**given)
    except (ValueError, VLLMValidationError) as error:
        raise OverlayError(
            f"vLLM does not take these sampling settings: {error}"
        ) from None
    return given


def _sized(setup: Setup, chosen: list[Workload]) -> Setup:
    known = [each for each in chosen if isinstance(each, Lengths)]
    longest = (each.cached_tokens + each.longest_uncached for each in known)
    return replace(
        setup,
        as_deployed=True,
        longest=max(longest, default=0),
        longest_uncached=max((each.longest_uncached for each in known), default=0),
    )


def _plan(
    setup: Setup,
    workload: Workload,
    users: int | None,
    rate: float | None,
    count: int | None,
    sampling: dict[str, float],
) -> tuple[Case, "Traffic"]:
    from vllm_overlay.suites.serving.traffic import Traffic

    usual = math.ceil(_SECONDS * rate) if rate else _REQUESTS_A_USER * (users or 1)
    requests = workload.requests(count or max(usual, _MIN_REQUESTS), setup.vocabulary)
    if len(requests) < (users or 1):
        raise OverlayError(
            f"{len(requests)} requests cannot keep {users} users busy. Give more "
            "requests, or fewer --users."
        )
    case: Case = {"model": setup.model, "workload": workload.name, "users": users}
    case |= ({"rate": rate} if rate else {}) | sampling
    prefix = workload.prefix(setup.vocabulary)
    return case, Traffic(requests, prefix, sampling, users, rate)


def _time(
    servers: dict[str, Server], case: Case, traffic: "Traffic", rounds: int
) -> dict[str, dict[str, Any]]:
    short = [
        replace(each, output_tokens=min(each.output_tokens, WARM_UP_TOKENS))
        for each in traffic.requests
    ]
    for server in servers.values():
        replace(traffic, requests=short).send(server)
    samples: dict[str, list[dict[str, float]]] = {arm: [] for arm in servers}
    gc.freeze()  # Or a collection of vLLM's modules would pause the client.
    try:
        for _ in range(rounds):
            for arm, server in servers.items():
                samples[arm].append(figures := traffic.send(server))
                time = f"{figures['request_us'] / 1000:.0f} ms a request"
                print(f"{json.dumps(case)}, {arm}: {time}", flush=True)
    finally:
        gc.unfreeze()
    return {
        arm: {
            field: round(statistics.median(each[field] for each in own), 3)
            for field in own[0]
        }
        | {"rounds_us": [round(each["request_us"]) for each in own]}
        for arm, own in samples.items()
    }


def _describe(record: Record, cases: list[Case]) -> str:
    def spread(figures: dict[str, float], name: str, digits: int) -> str:
        median, p99 = (figures[f"{name}{each}_us"] / 1000 for each in ("", "_p99"))
        return f"{median:.{digits}f} ({p99:.{digits}f})"

    lines = []
    for case in cases:
        arms = record.of(case)
        for arm in filter(arms.get, ("stock", "tuned", "overlay")):
            own, stock = arms[arm], arms["stock"]
            gain = f" ({stock['request_us'] / own['request_us']:.2f}x)"
            lines.append(
                (
                    case["workload"],
                    case["users"] or f"{case['rate']:g} a second",
                    arm,
                    f"{own['requests_per_second']:.2f}",
                    f"{own['request_us'] / 1000:.0f}" + ("" if own is stock else gain),
                    spread(own, "first_token", 1),
                    spread(own, "between_tokens", 2),
                    f"{own['cached_share']:.0%}" if "cached_share" in own else "",
                )
            )
    header = (
        *("workload", "users", "arm", "requests a second", "ms a request"),
        *("first token, ms (p99)", "between tokens, ms (p99)", "input cached"),
    )
    return format_table(header, lines)
