# SPDX-License-Identifier: Apache-2.0
"""The commands of this suite."""

from vllm_overlay.harness.arguments import Commands


def add_commands(commands: Commands, benchmarks: Commands) -> None:
    benchmarks.add("mhc", f"{__package__}.bench:bench", "DeepSeek-V4's mHC")
