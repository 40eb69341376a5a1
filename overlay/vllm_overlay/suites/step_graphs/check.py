# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `step-graphs`."""

from collections.abc import Iterator

from vllm.v1.worker.gpu.step_graphs.stages import unknown_stage
from vllm_overlay.harness.finding import Finding


def findings() -> Iterator[Finding]:
    unknown = unknown_stage()
    what = "stages of vLLM's step that a replay would skip"
    yield Finding(what, "-", unknown or "none", unknown is None)
