# SPDX-License-Identifier: Apache-2.0
"""Attention for a few requests with a few queries each."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import choice

ENABLED = choice(
    "VLLM_OVERLAY_DECODE_ATTENTION",
    ("1", "0"),
    affects_compile_cache=False,
    ranks_must_agree=True,
)
PATH = FastPath(
    "decode-attention",
    "Decode attention",
    (ENABLED,),
    serves="models with multi-head or grouped-query attention",
    offer=(
        "before_warm_up",
        "vllm.model_executor.kernels.attention.decode.tuning.offer",
    ),
)
