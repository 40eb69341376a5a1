# SPDX-License-Identifier: Apache-2.0
"""`bench patches`: what one patch contributes, by serving a model without it."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import results
from vllm_overlay.harness.gpu import free_memory, require_gpu
from vllm_overlay.suites.serving.arms import Setup
from vllm_overlay.suites.serving.choices import ROUNDS, WITHOUT
from vllm_overlay.suites.serving.client import make_prompts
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
    patches: list[str] | None = None,
    rounds: int = ROUNDS,
) -> None:
    check_writable(output)
    current_merge()
    gpu = require_gpu()
    left = iter(dict.fromkeys(patches or WITHOUT))
    rows: list[results.Row] = []
    with stopping_on_sigterm(), tempfile.TemporaryDirectory() as work:
        setup = Setup(model, options, 1, Path(work))
        free = free_memory()
        setup.require_room_for_two(free)
        room = setup.how_many_fit(free) - 1
        while shift := list(itertools.islice(left, room)):
            rows += measure(gpu, setup, shift, rounds)
            results.save(output, rows)
    print(f"{gpu}, one request: without the patch → with all.")
    print(describe(rows))


def measure(
    gpu: str, setup: Setup, patches: list[str], rounds: int
) -> Iterator[results.Row]:
    arms = ["overlay", *(f"no-{each}" for each in patches)]
    prompts = make_prompts(1, setup.vocabulary)
    with side_by_side(setup, arms) as servers:
        for server in servers.values():
            warm_up(server, prompts)
        every, *others = time_in_turns(servers, prompts, rounds).values()
    for patch, without in zip(patches, others, strict=True):
        case = {"model": setup.model, "patch": patch}
        times = without["token_us"], every["token_us"]
        details = {"stock": without, "overlay": every}
        yield results.Row("patches", case, gpu, *times, details)


def describe(rows: list[results.Row]) -> str:
    def line(row: results.Row) -> tuple[object, ...]:
        firsts = (row.details[arm]["first_token_us"] for arm in ("stock", "overlay"))
        return (
            *row.case.values(),
            results.pair(row.stock_us / 1000, row.overlay_us / 1000, 2),
            f"{row.speedup:.2f}x",
            " → ".join(f"{us / 1000:.1f}" for us in firsts),
        )

    header = "model", "patch", "ms a token", "speed-up", "first token, ms"
    return format_table(header, map(line, rows))
