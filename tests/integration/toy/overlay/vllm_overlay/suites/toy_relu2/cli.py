# SPDX-License-Identifier: Apache-2.0
"""The commands of this suite."""

from vllm_overlay.harness.arguments import Commands, positive


def add_commands(commands: Commands, benchmarks: Commands) -> None:
    bench = benchmarks.add("toy", f"{__package__}.bench:bench", "time the toy")
    bench.add_argument("--calls", type=positive, default=1000)
