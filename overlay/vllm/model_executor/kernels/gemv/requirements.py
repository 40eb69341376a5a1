# SPDX-License-Identifier: Apache-2.0
"""What the fused MoE block and the linear GEMV ask of an engine and of a result."""

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.overlay.fast_path import Checks, predicate
from vllm.platforms import current_platform

# Stock is this close to FP32 unless we misread the layout. FP8 activations give 0.05 in
# a MoE block.
STOCK_ERROR = 0.2
# Our error is at most this many times stock's, plus the output's rounding.
ERROR_RATIO, ROUNDING = 1.1, 2.0**-8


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
