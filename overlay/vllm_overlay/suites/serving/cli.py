# SPDX-License-Identifier: Apache-2.0
"""The commands of this suite."""

from vllm_overlay.harness.arguments import Commands, positives
from vllm_overlay.harness.models import DIMENSIONS


def add_commands(commands: Commands, benchmarks: Commands) -> None:
    bench = benchmarks.add(
        "serve", f"{__package__}.bench:bench", "`vllm serve`, off and on"
    )
    names = ", ".join((*DIMENSIONS, "v4-flash"))
    bench.add_argument("model", help=f"a model, or for random weights one of {names}")
    bench.add_argument(
        "--batch",
        dest="batches",
        type=positives,
        action="extend",
        metavar="SIZES",
        help="comma-separated; default: 1,4,16,64",
    )
    bench.add_argument(
        "options", nargs="*", metavar="-- OPTION", help="passed to `vllm serve`"
    )
