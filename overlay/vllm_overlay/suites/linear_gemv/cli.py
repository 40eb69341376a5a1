# SPDX-License-Identifier: Apache-2.0
"""The commands of this suite."""

from vllm_overlay.harness.arguments import Commands
from vllm_overlay.suites.linear_gemv.models import MODELS


def add_commands(commands: Commands, benchmarks: Commands) -> None:
    bench = benchmarks.add("linear", f"{__package__}.bench:bench", "linear layers")
    bench.add_argument(
        "--model", dest="models", nargs="+", choices=MODELS, help="default: all"
    )
