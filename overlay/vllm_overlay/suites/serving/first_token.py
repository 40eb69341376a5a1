# SPDX-License-Identifier: Apache-2.0
"""`bench first-token`: whether the overlay delays a prefill, on a host that drifts."""

import math
import statistics
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import results
from vllm_overlay.harness.gpu import free_memory, require_gpu
from vllm_overlay.harness.server import ARMS, Server
from vllm_overlay.suites.serving.arms import Setup
from vllm_overlay.suites.serving.choices import PAIRS
from vllm_overlay.suites.serving.client import PROMPT_TOKENS, complete, make_prompts
from vllm_overlay.suites.serving.evidence import call_probe
from vllm_overlay.suites.serving.rounds import side_by_side, stopping_on_sigterm

# Few, so that the host sets the pace and does not spin while it waits for the GPU.
_HOST_TOKENS = 1024
# With fewer, not even the least and the greatest ratio make a 95% interval.
_MIN_PAIRS = 6
# Each arm's microseconds.
Pair = dict[str, float]


def bench(
    model: str, options: list[str], output: Path | None, pairs: int = PAIRS
) -> None:
    if pairs < _MIN_PAIRS:
        raise OverlayError(
            f"--pairs {pairs} is too few for a 95% interval. Use {_MIN_PAIRS} or more."
        )
    check_writable(output)
    current_merge()
    gpu = require_gpu()
    rows = []
    with stopping_on_sigterm(), tempfile.TemporaryDirectory() as work:
        setup = Setup(model, options, 1, Path(work))
        setup.require_room_for_two(free_memory())
        with side_by_side(setup, ARMS) as servers:
            for row in measure(gpu, setup, servers, pairs):
                rows.append(row)
                results.save(output, rows)
    print(f"{gpu}, one request: stock → overlay.")
    print(describe(rows))


def measure(
    gpu: str, setup: Setup, servers: dict[str, Server], pairs: int
) -> Iterator[results.Row]:
    """The servers' workers are left pinned."""
    for timed, tokens, time_pair in (
        ("first token", PROMPT_TOKENS, _in_turns),
        ("worker's CPU", _host_tokens(servers), _at_once),
    ):
        prompt = make_prompts(1, setup.vocabulary, tokens)[0]
        orders = [servers, dict(reversed(servers.items()))]
        _warm_up, *times = (time_pair(orders[n % 2], prompt) for n in range(pairs + 1))
        yield summarise(
            gpu, {"model": setup.model, "timed": timed, "tokens": tokens}, times
        )


def _host_tokens(servers: dict[str, Server]) -> int:
    """More than vLLM's CUDA graphs hold, since a replay skips the layers' Python."""
    graph = max(int(call_probe(each, "largest_graph")) for each in servers.values())
    return min(max(_HOST_TOKENS, graph + 16), PROMPT_TOKENS)


def _in_turns(servers: dict[str, Server], prompt: list[int]) -> Pair:
    return {
        arm: complete(server, [prompt], 1)[1].first_token_us
        for arm, server in servers.items()
    }


def _at_once(servers: dict[str, Server], prompt: list[int]) -> Pair:
    """The workers share one CPU, so whatever slows it slows both alike."""

    def cpu_us(server: Server) -> float:
        call_probe(server, "pin")
        before = float(call_probe(server, "cpu_seconds"))
        complete(server, [prompt], 1)
        return 1e6 * (float(call_probe(server, "cpu_seconds")) - before)

    with ThreadPoolExecutor() as pool:
        return dict(zip(servers, pool.map(cpu_us, servers.values()), strict=True))


def summarise(gpu: str, case: dict[str, str | int], times: list[Pair]) -> results.Row:
    """The median of the pairs' ratios, and the sign test's 95% interval for it."""
    ratios = sorted(pair["overlay"] / pair["stock"] for pair in times)
    count, cut = len(ratios), 0
    while 40 * sum(math.comb(count, n) for n in range(cut + 2)) <= 2**count:
        cut += 1
    details = {
        "pairs": count,
        "ratio": round(statistics.median(ratios), 5),
        "interval": [round(ratios[cut], 5), round(ratios[-1 - cut], 5)],
    }
    stock, overlay = (statistics.median(pair[arm] for pair in times) for arm in ARMS)
    return results.Row("first-token", case, gpu, stock, overlay, details)


def describe(rows: list[results.Row]) -> str:
    def line(row: results.Row) -> tuple[object, ...]:
        return (
            *row.case.values(),
            row.details["pairs"],
            results.pair(row.stock_us / 1000, row.overlay_us / 1000),
            f"{row.details['ratio'] - 1:+.2%}",
            " to ".join(f"{end - 1:+.2%}" for end in row.details["interval"]),
        )

    header = "model", "timed", "tokens", "pairs", "ms", "change", "95% interval"
    return format_table(header, map(line, rows))
