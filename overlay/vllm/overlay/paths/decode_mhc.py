# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4's hyper-connections at a few tokens."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import choice

ENABLED = choice(
    "VLLM_OVERLAY_DECODE_MHC",
    ("1", "0"),
    affects_compile_cache=False,
    ranks_must_agree=True,
)
PATH = FastPath(
    "decode-mhc",
    "Decode mHC",
    (ENABLED,),
    serves="DeepSeek-V4",
    offer=("before_warm_up", "vllm.model_executor.kernels.decode_mhc.tuning.offer"),
)
