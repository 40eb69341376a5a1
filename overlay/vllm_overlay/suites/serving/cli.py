# SPDX-License-Identifier: Apache-2.0
"""The commands of this suite."""

from argparse import _ActionsContainer
from pathlib import Path

from vllm_overlay.harness.arguments import Commands, names, positive, positives, rate
from vllm_overlay.suites.serving.choices import (
    BATCHES,
    BUILT_IN,
    FIRST_TOKEN_LENGTHS,
    PAIRS,
    ROUNDS,
    TUNED,
    USERS,
    WITHOUT,
)


def add_commands(commands: Commands, benchmarks: Commands) -> None:
    summary = "compare a model's predictions, stock and overlay"
    compare = commands.add("compare", f"{__package__}.compare:compare", summary)
    compare.add_argument("model", metavar="MODEL", help="as for `vllm serve`")
    compare.add_argument(
        "--text", type=Path, metavar="FILE", help="default: Python's reference manual"
    )
    compare.add_argument(
        "--tokens", type=positive, default=4096, help="at most; default: 4096"
    )
    compare.add_argument(
        "--batch", type=positive, default=1, help="requests at once; default: 1"
    )
    compare.add_argument(
        "--json", dest="output", type=Path, metavar="FILE", help="save the result"
    )
    compare.add_argument(
        "options", nargs="*", metavar="-- OPTION", help="vLLM's engine options"
    )

    _add_benchmarks(benchmarks)


def _add_benchmarks(benchmarks: Commands) -> None:
    serve, patches, start, first_token = (
        benchmarks.add(name, f"{__package__}.{module}:bench", summary)
        for name, module, summary in (
            ("serve", "bench", "`vllm serve`, off and on"),
            ("patches", "shares", "`vllm serve` without each patch in turn"),
            ("start", "start", "a server's start and KV cache, off and on"),
            (
                "first-token",
                "first_token",
                "one prompt's wait and GPU time, off and on",
            ),
        )
    )
    built_in = ", ".join(BUILT_IN)
    for each in (serve, start, first_token):
        each.add_argument(
            "model", help=f"a model, or for random weights one of {built_in}"
        )
    patches.add_argument("model", choices=BUILT_IN, help="with random weights")
    _add_list(first_token, "--tokens", "lengths", FIRST_TOKEN_LENGTHS)
    first_token.add_argument(
        "--pairs", type=positive, default=PAIRS, help=f"default: {PAIRS}"
    )
    patches.add_argument(
        "--patch",
        dest="patches",
        choices=WITHOUT,
        action="append",
        help="may be repeated; default: all",
    )
    _add_list(serve, "--batch", "batches", BATCHES)
    _add_whole_requests(
        serve.add_argument_group("whole requests, or lengths for --batch")
    )
    for each in (serve, patches, start):
        each.add_argument(
            "--rounds", type=positive, default=ROUNDS, help=f"default: {ROUNDS}"
        )
    for each in (serve, patches, start, first_token):
        each.add_argument(
            "options", nargs="*", metavar="-- OPTION", help="passed to `vllm serve`"
        )


def _add_whole_requests(group: _ActionsContainer) -> None:
    group.add_argument(
        "--workload",
        type=names,
        action="extend",
        metavar="NAMES",
        help="chat, agent or, by default, both",
    )
    group.add_argument(
        "--dataset",
        type=Path,
        metavar="FILE",
        help="JSON lines with `prompt` or `messages`",
    )
    for name, summary in (
        ("input", "a request's own; default: 1500"),
        ("output", "default: 300"),
        ("cached", "a prefix that all requests share"),
    ):
        group.add_argument(f"--{name}-tokens", type=positive, metavar="N", help=summary)
    _add_list(group, "--users", "users", USERS)
    group.add_argument(
        "--rate", type=rate, help="requests a second, in place of --users"
    )
    group.add_argument(
        "--requests",
        type=positive,
        metavar="N",
        help="in a round; default: 4 a user, at least 8",
    )
    for name in ("temperature", "top-p", "top-k", "presence-penalty"):
        kind = int if name == "top-k" else float
        group.add_argument(f"--{name}", type=kind, metavar="X", help="as in a request")
    group.add_argument(
        "--tuned",
        metavar="OPTIONS",
        help=f"tuned stock's, or '' for no such arm; default: {TUNED}",
    )


def _add_list(
    parser: _ActionsContainer, option: str, name: str, default: tuple[int, ...]
) -> None:
    summary = f"comma-separated; default: {','.join(map(str, default))}"
    parser.add_argument(
        option,
        dest=name,
        type=positives,
        action="extend",
        metavar="SIZES",
        help=summary,
    )
