# SPDX-License-Identifier: Apache-2.0
"""A decode step of Qwen's gated delta net in one kernel."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import choice

ENABLED = choice(
    "VLLM_OVERLAY_DECODE_GDN",
    ("1", "0"),
    affects_compile_cache=False,
    ranks_must_agree=True,
)
PATH = FastPath(
    "decode-gdn",
    "Decode GDN",
    (ENABLED,),
    serves="models with Qwen's gated delta net",
    offer=("before_capture", "vllm.model_executor.kernels.decode_gdn.tuning.offer"),
)
