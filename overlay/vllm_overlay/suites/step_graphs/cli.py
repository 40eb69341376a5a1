# SPDX-License-Identifier: Apache-2.0
"""The commands of this suite."""

from vllm_overlay.harness.arguments import Commands

MODELS = ("qwen3-30b", "qwen3.5-35b", "v4-flash")


def add_commands(commands: Commands, benchmarks: Commands) -> None:
    bench = benchmarks.add(
        "step", f"{__package__}.bench:bench", "the host's time for a decode step"
    )
    bench.add_argument(
        "--model",
        dest="models",
        choices=MODELS,
        action="append",
        help="can be given several times; default: all",
    )
