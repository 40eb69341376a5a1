# SPDX-License-Identifier: Apache-2.0
"""What the CUDA kernels that read weights in place ask of an engine."""

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.overlay import reasons
from vllm.overlay.device import Device, why_not_device
from vllm.overlay.reasons import Checks, predicate, unless


@predicate
def why_not_kernels(config: VllmConfig, device: Device) -> Checks:
    yield unless(why_not_device(device))
    yield config.lora_config is not None, reasons.LORA
    yield envs.VLLM_BATCH_INVARIANT, reasons.BATCH_INVARIANT
    yield is_offloading(config), reasons.OFFLOADED


def is_offloading(config: VllmConfig) -> bool:
    offload = config.offload_config
    return offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
