# SPDX-License-Identifier: Apache-2.0
"""The fast path's offer. Until the engine qualifies, it imports no kernel."""

import torch

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.model_executor.kernels.jit.requirements import why_not_kernels
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.overlay import reasons
from vllm.overlay.device import Device
from vllm.overlay.reasons import Checks, predicate, refuse_for, unless
from vllm.overlay.tunable import Tunable


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    if not (runners := moe_runners(config)):
        return []
    refuse_for(why_not_engine(config, device))
    from vllm.model_executor.layers.fused_moe.dispatch.block.tuning import find_blocks

    return list(find_blocks(runners, device, config.num_speculative_tokens))


def moe_runners(config: VllmConfig) -> list[MoERunner]:
    """A drafter's layers are among them."""
    layers = config.compilation_config.static_forward_context.values()
    return [each for each in layers if isinstance(each, MoERunner)]


@predicate
def why_not_engine(config: VllmConfig, device: Device) -> Checks:
    backend, parallel = envs.VLLM_OVERLAY_MOE_BACKEND, config.parallel_config
    yield (
        backend not in ("auto", "block"),
        reasons.setting("VLLM_OVERLAY_MOE_BACKEND", backend),
    )
    yield unless(why_not_kernels(config, device))
    yield parallel.enable_eplb, reasons.EPLB
    yield parallel.use_ubatching, reasons.MICROBATCHING
    yield (
        parallel.data_parallel_size > 1,
        "data parallelism is enabled",
        reasons.use_tensor_parallelism("data"),
    )
