# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4 without DeepGEMM and FlashMLA."""

from typing import Any

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import choice

PATH = FastPath(
    "dsv4-portable",
    "DeepSeek-V4",
    (
        # "auto" takes the path on GPUs before Hopper.
        choice(
            "VLLM_OVERLAY_DSV4_PORTABLE",
            ("auto", "1", "0"),
            affects_compile_cache=True,
            ranks_must_agree=True,
        ),
    ),
    serves="DeepSeek-V4 on NVIDIA GPUs before Hopper",
    offer=("before_profiling", "vllm.overlay.paths.dsv4_portable.offer"),
)


def offer(config: object, model: Any, device: object) -> list[Any]:
    """Here, since a module of that model's package would import the whole model."""
    if not PATH.decisions:
        return []
    from vllm.models.deepseek_v4.nvidia.portable.self_check import kinds_in

    return kinds_in(model)
