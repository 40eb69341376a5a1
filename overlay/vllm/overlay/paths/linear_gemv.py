# SPDX-License-Identifier: Apache-2.0
"""A GEMV for linear layers at a few tokens."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import choice

ENABLED = choice(
    "VLLM_OVERLAY_LINEAR_GEMV",
    ("1", "0", "always"),
    affects_compile_cache=True,
    ranks_must_agree=True,
)
PATH = FastPath(
    "linear-gemv",
    "Linear GEMV",
    (ENABLED,),
    serves="models with linear layers",
    offer=("before_capture", "vllm.model_executor.kernels.gemv.dense.tuning.offer"),
)
