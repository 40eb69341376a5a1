# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4 without DeepGEMM and FlashMLA."""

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
    offer=("before_profiling", "vllm.model_executor.kernels.dsv4_portable.offer"),
)
