# SPDX-License-Identifier: Apache-2.0
"""Norms and rotary embeddings at a few tokens, fused into their neighbours."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import choice

ENABLED = choice(
    "VLLM_OVERLAY_STEP_FUSIONS",
    ("1", "0"),
    affects_compile_cache=True,
    ranks_must_agree=True,
)
PATH = FastPath(
    "step-fusions",
    "Step fusions",
    (ENABLED,),
    serves="16-bit models",
    offer=("before_warm_up", "vllm.model_executor.kernels.fusions.tuning.offer"),
)
