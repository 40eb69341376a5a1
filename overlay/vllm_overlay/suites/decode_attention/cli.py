# SPDX-License-Identifier: Apache-2.0
"""The commands of this suite."""

from vllm_overlay.harness.arguments import Commands


def add_commands(commands: Commands, benchmarks: Commands) -> None:
    benchmarks.add("attention", f"{__package__}.bench:bench", "attention in decoding")
