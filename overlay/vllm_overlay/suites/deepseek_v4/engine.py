# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4 in a process of its own."""

from vllm_overlay.harness import engine


class Engine(engine.Engine):
    probe = f"{__package__}.probe:Probe"
