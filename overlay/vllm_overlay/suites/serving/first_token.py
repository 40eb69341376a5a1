# SPDX-License-Identifier: Apache-2.0
"""`bench first-token`: how long a prompt waits, beside the GPU's own time."""

import statistics
import tempfile
from pathlib import Path

from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import results
from vllm_overlay.harness.gpu import free_memory, require_gpu
from vllm_overlay.harness.profiling import profiled
from vllm_overlay.harness.server import ARMS, Server
from vllm_overlay.suites.serving.arms import Setup
from vllm_overlay.suites.serving.choices import FIRST_TOKEN_LENGTHS, PAIRS
from vllm_overlay.suites.serving.client import Texts, complete, make_prompts
from vllm_overlay.suites.serving.record import Case, Record, digest
from vllm_overlay.suites.serving.rounds import side_by_side, stopping_on_sigterm

_TIMED = ("first token", "GPU")
_WARM_UPS = 2


def bench(
    model: str,
    options: list[str],
    output: Path | None,
    lengths: list[int] | None = None,
    pairs: int = PAIRS,
) -> None:
    check_writable(output)
    current_merge()
    gpu = require_gpu()
    lengths = sorted(set(lengths or FIRST_TOKEN_LENGTHS))
    record = Record(output, "first-token", gpu, digest(options, pairs), "us")
    cases = [_case(model, timed, tokens) for timed in _TIMED for tokens in lengths]
    most = lengths[-1] + 1
    with stopping_on_sigterm(), tempfile.TemporaryDirectory() as work:
        setup = Setup(
            model,
            options,
            1,
            Path(work),
            as_deployed=True,
            longest=most,
            longest_uncached=most,
        )
        for arms in setup.shifts(free_memory(), list(ARMS)):
            if left := record.lacking(cases, arms):
                with side_by_side(setup, arms) as servers:
                    # The GPU's come last: the profiler slows a process even afterwards.
                    for case in left:
                        record.add(case, _measure(setup, servers, case, pairs))
    record.save()
    print(f"{gpu}, {model}, one request: stock → overlay.")
    print(_describe(record, model, lengths))


def _case(model: str, timed: str, tokens: int) -> Case:
    return {"model": model, "timed": timed, "tokens": tokens}


def _measure(
    setup: Setup, servers: dict[str, Server], case: Case, pairs: int
) -> dict[str, dict[str, float]]:
    count = _WARM_UPS + pairs + 2  # All differ, so none is in the prefix cache.
    *prompts, warm_up, last = make_prompts(count, setup.vocabulary, case["tokens"])
    if case["timed"] != "GPU":
        return _in_turns(servers, prompts)
    figures = {}
    for arm, server in servers.items():
        complete(server, [warm_up], 1)
        with profiled(server, setup.traces(arm)) as trace:
            complete(server, [last], 1)
        figures[arm] = {"us": trace.busy_us()}
    return figures


def _in_turns(
    servers: dict[str, Server], prompts: Texts
) -> dict[str, dict[str, float]]:
    """The host's speed drifts, so each arm goes first in every other pair."""
    times: dict[str, list[float]] = {arm: [] for arm in servers}
    for number, prompt in enumerate(prompts):
        for arm in list(servers)[:: -1 if number % 2 else 1]:
            times[arm].append(complete(servers[arm], [prompt], 1)[1].first_token_us)
    return {
        arm: {"us": statistics.median(own[_WARM_UPS:])} for arm, own in times.items()
    }


def _describe(record: Record, model: str, lengths: list[int]) -> str:
    def line(tokens: int) -> tuple[object, ...]:
        waited, worked = (
            [record.of(_case(model, timed, tokens))[arm]["us"] / 1000 for arm in ARMS]
            for timed in _TIMED
        )
        speedup = f"{waited[0] / waited[1]:.2f}x"
        return (
            tokens,
            results.pair(waited[0], waited[1]),
            speedup,
            results.pair(worked[0], worked[1]),
        )

    header = "tokens", "first token, ms", "speed-up", "the GPU works, ms"
    return format_table(header, map(line, lengths))
