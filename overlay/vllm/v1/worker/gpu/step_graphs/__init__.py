# SPDX-License-Identifier: Apache-2.0
"""Replay the work around the model's decode graph from two more CUDA graphs.

The input graph holds what `execute_model` launches before the model. A sampling graph
holds the sampler and the update of the request state. Neither holds any of the model's
own code or a collective: the embedding and the LM head run as in stock. So hooks on the
model run, and a rank may leave a step to stock without the others.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.worker.gpu.step_graphs.replay import StepGraphs

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

__all__ = ["StepGraphs", "capture_step_graphs"]


def capture_step_graphs(runner: GPUModelRunner) -> StepGraphs | None:
    """Every rank calls this once the model's graphs exist. It logs its choice."""
    # It subclasses the runner, whose module imports this one.
    from vllm.v1.worker.gpu.step_graphs.capture import capture

    return capture(runner)
