# SPDX-License-Identifier: Apache-2.0
"""The commands of this suite."""

from pathlib import Path

from vllm_overlay.harness.arguments import Commands, positive, positives
from vllm_overlay.suites.serving.choices import BUILT_IN, PAIRS, ROUNDS, WITHOUT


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
            ("first-token", "first_token", "one prefill, off and on, in many pairs"),
        )
    )
    names = ", ".join(BUILT_IN)
    for each in (serve, start):
        each.add_argument(
            "model", help=f"a model, or for random weights one of {names}"
        )
    for each in (patches, first_token):
        each.add_argument("model", choices=BUILT_IN, help="with random weights")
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
    serve.add_argument(
        "--batch",
        dest="batches",
        type=positives,
        action="extend",
        metavar="SIZES",
        help="comma-separated; default: 1,4,16,64",
    )
    for each in (serve, patches, start):
        each.add_argument(
            "--rounds", type=positive, default=ROUNDS, help=f"default: {ROUNDS}"
        )
    for each in (serve, patches, start, first_token):
        each.add_argument(
            "options", nargs="*", metavar="-- OPTION", help="passed to `vllm serve`"
        )
