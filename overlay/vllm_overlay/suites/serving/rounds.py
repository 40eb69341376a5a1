# SPDX-License-Identifier: Apache-2.0
"""Time running servers in turns."""

import signal
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

from vllm_overlay.harness.server import Server
from vllm_overlay.suites.serving import evidence
from vllm_overlay.suites.serving.arms import Setup
from vllm_overlay.suites.serving.client import OUTPUT_TOKENS, Texts, complete

WARM_UP_TOKENS = 32
# The time to a first token is noisy, so it gets further rounds of this many requests.
_PREFILLS = 48


@contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Unwind as on Ctrl-C, or the servers would live on and hold the GPU."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def side_by_side(setup: Setup, arms: list[str]) -> Iterator[dict[str, Server]]:
    """These arms' servers, once all are ready."""
    print(f"Starting the server for: {', '.join(arms)}.", flush=True)
    with ExitStack() as stack:
        servers = {arm: stack.enter_context(setup.start(arm)) for arm in arms}
        for server in servers.values():
            server.wait_until_ready()
            if setup.random_weights:
                evidence.call_probe(server, "spread_routing")
        yield servers


def warm_up(server: Server, prompts: Texts) -> Texts:
    """Go on until the whole batch decodes, which compiles the kernels on the way.

    A round may still compile one, if its requests fall into steps of other sizes.
    """
    return complete(server, prompts, WARM_UP_TOKENS + len(prompts))[0]


def time_in_turns(
    servers: dict[str, Server], prompts: Texts, rounds: int, tokens: int = OUTPUT_TOKENS
) -> dict[str, dict[str, float]]:
    """Each server's medians. They have had these prompts before."""
    samples: dict[str, list[dict[str, float]]] = {arm: [] for arm in servers}
    for seed in range(rounds):
        for arm, server in servers.items():
            with evidence.gpu_load() as load:
                _, timing = complete(server, prompts, tokens, seed)
            busy = {"gpu_busy_percent": statistics.median(load)} if load else {}
            samples[arm].append(asdict(timing) | busy)
            print(
                f"batch {len(prompts)}, {arm}: {timing.first_token_us / 1000:.1f} ms "
                f"to the first token, then {timing.token_us / 1000:.3f} ms a token",
                flush=True,
            )
    for _ in range(_PREFILLS // len(prompts)):
        for arm, server in servers.items():
            _, timing = complete(server, prompts, 1)
            samples[arm].append({"first_token_us": timing.first_token_us})
    return {arm: _medians(own) for arm, own in samples.items()}


def _medians(samples: list[dict[str, float]]) -> dict[str, float]:
    figures = {
        field: statistics.median(each[field] for each in samples if field in each)
        for field in samples[0]
    }
    if len(samples) > 1:
        firsts = statistics.quantiles(each["first_token_us"] for each in samples)
        figures["first_token_spread_us"] = firsts[2] - firsts[0]
    return {field: round(value, 2) for field, value in figures.items()}
