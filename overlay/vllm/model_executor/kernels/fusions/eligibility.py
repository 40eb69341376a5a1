# SPDX-License-Identifier: Apache-2.0
"""Whether an engine fuses. This decides what is compiled, so no timing has a say."""

from typing import TYPE_CHECKING

import torch

from vllm.config.compilation import CompilationMode, CUDAGraphMode
from vllm.overlay import reasons
from vllm.overlay.device import Device
from vllm.overlay.paths.step_fusions import ENABLED
from vllm.overlay.reasons import Checks, predicate, setting, unless

if TYPE_CHECKING:
    from vllm.config import VllmConfig

MAX_TOKENS = 64


@predicate
def why_not_engine(config: "VllmConfig", device: Device) -> Checks:
    from vllm.model_executor.kernels.jit.requirements import why_not_kernels

    yield ENABLED.read() == "0", setting(ENABLED.name, 0)
    yield unless(why_not_kernels(config, device))
    dtype = getattr(config.model_config, "dtype", None)
    yield dtype not in (torch.bfloat16, torch.float16), reasons.NOT_16_BIT
    yield (
        config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE,
        "there are no CUDA graphs",
        reasons.USE_GRAPHS,
    )
    yield config.parallel_config.use_ubatching, reasons.MICROBATCHING


def small_range(config: "VllmConfig") -> list[int]:
    """The end of a compile range for small steps, so that larger ones stay stock's.

    The front end calls this too, and must not start CUDA.
    """
    from vllm.platforms import current_platform

    capability = current_platform.is_cuda() and current_platform.get_device_capability()
    device = Device("", capability.to_int() if capability else 0)
    is_wanted = (
        config.compilation_config.mode == CompilationMode.VLLM_COMPILE
        and config.scheduler_config.max_num_batched_tokens > MAX_TOKENS
        and not why_not_engine(config, device)
    )
    return [MAX_TOKENS] * is_wanted
