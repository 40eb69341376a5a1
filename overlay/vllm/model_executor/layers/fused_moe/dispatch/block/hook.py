# SPDX-License-Identifier: Apache-2.0
"""What every GPU worker calls before it captures graphs. It needs nothing of CUDA's."""

from typing import TYPE_CHECKING

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.model_executor.kernels.hopper.requirements import why_not_kernels
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.overlay.fast_path import Checks, predicate, unless
from vllm.overlay.measured import on_any_rank
from vllm.overlay.paths.moe_dispatch import PATH
from vllm.overlay.reloads import guard_graphs

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


def prepare_moe_blocks(worker: "Worker") -> None:
    """Every rank of a tensor-parallel group has to call this."""
    config = worker.vllm_config
    # vLLM's own tests of the worker give it a configuration without layers.
    if not hasattr(config.compilation_config, "static_forward_context"):
        return
    if not (runners := moe_runners(config)):
        return
    if reason := on_any_rank(why_not_engine(config)):
        PATH.report("no fused block", reason)
        return
    from vllm.model_executor.layers.fused_moe.dispatch.block.start import attach_blocks

    attach_blocks(config, runners)
    blocks = [each.block for each in runners if each.block is not None]
    guard_graphs(worker.model_runner, PATH.name, lambda: [b.layout() for b in blocks])


def moe_runners(config: VllmConfig) -> list[MoERunner]:
    """A drafter's layers are among them."""
    layers = config.compilation_config.static_forward_context.values()
    return [each for each in layers if isinstance(each, MoERunner)]


@predicate
def why_not_engine(config: VllmConfig) -> Checks:
    backend = envs.VLLM_OVERLAY_MOE_BACKEND
    yield backend not in ("auto", "block"), f"VLLM_OVERLAY_MOE_BACKEND is {backend}"
    yield unless(why_not_kernels(config))
    parallel = config.parallel_config
    yield parallel.enable_eplb, "EPLB is enabled"
    yield parallel.use_ubatching, "microbatching is enabled"
    yield parallel.data_parallel_size > 1, "data parallelism is enabled"
