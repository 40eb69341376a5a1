# SPDX-License-Identifier: Apache-2.0
"""A drafter's logits from a 4-bit copy of its LM head."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import choice

ENABLED = choice(
    "VLLM_OVERLAY_DRAFT_HEAD",
    ("1", "0"),
    affects_compile_cache=False,
    ranks_must_agree=True,
)
PATH = FastPath(
    "draft-head",
    "Draft head",
    (ENABLED,),
    serves="speculation with a drafter that has an LM head",
    # So that vLLM sizes the KV cache with the copy in place.
    offer=("before_profiling", "vllm.model_executor.kernels.draft_head.tuning.offer"),
)
