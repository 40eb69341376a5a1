# SPDX-License-Identifier: Apache-2.0
"""Attention for a few requests with one query each."""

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
    prepare={
        "before_warm_up": (
            "vllm.model_executor.kernels.attention.single_query.hook"
            ".prepare_attention_layers"
        )
    },
)
