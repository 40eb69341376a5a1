# SPDX-License-Identifier: Apache-2.0
"""What the kernels that read weights in place ask of an engine."""

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.overlay.fast_path import Checks, predicate
from vllm.platforms import current_platform


@predicate
def why_not_kernels(config: VllmConfig) -> Checks:
    yield (
        not (current_platform.is_cuda() and current_platform.is_device_capability(90)),
        "it needs a Hopper GPU",
    )
    yield config.lora_config is not None, "LoRA is enabled"
    yield envs.VLLM_BATCH_INVARIANT, "batch invariance is enabled"
    offload = config.offload_config
    yield (
        offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0,
        "weights are offloaded",
    )
