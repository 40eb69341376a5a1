# SPDX-License-Identifier: Apache-2.0
"""Ask whether this machine has a GPU."""

from vllm_overlay.core.errors import OverlayError


def gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def architecture() -> str:
    """The NVIDIA GPU's name for nvcc, such as sm_90."""
    import torch

    return "sm_{}{}".format(*torch.cuda.get_device_capability())


def free_memory() -> int:
    """The GPU's free bytes."""
    import torch

    return torch.cuda.mem_get_info()[0]


def busy_percent() -> int | None:
    """For how much of the last moment the GPU ran a kernel, if NVML can tell."""
    import torch

    try:
        return torch.cuda.utilization()
    except Exception:  # NVML is optional, and has error types of its own.
        return None


def require_gpu() -> str:
    if name := gpu_name():
        return name
    raise OverlayError(
        "this measures on a GPU, and torch sees none. Check the driver and "
        "CUDA_VISIBLE_DEVICES; `vllm-overlay check` runs without a GPU."
    )
