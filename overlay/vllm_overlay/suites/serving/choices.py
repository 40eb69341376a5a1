# SPDX-License-Identifier: Apache-2.0
"""What the serving benchmarks' options can name."""

from vllm_overlay.harness.models import DIMENSIONS
from vllm_overlay.suites.serving.drafters import DRAFTERS

BUILT_IN = (*DIMENSIONS, "v4-flash", *DRAFTERS)
ROUNDS = 3
BATCHES = (1, 4, 16, 64)
USERS = (1, 4, 16)
PAIRS = 20
FIRST_TOKEN_LENGTHS = (100, 400, 1500, 8000)
# What vLLM itself offers for a sooner first token.
TUNED = "--compilation-config.max_prefill_cudagraph_capture_tokens=8192"
# What turns one patch's fast path off, and leaves those that require the patch on.
WITHOUT = {
    "moe-dispatch": {"VLLM_OVERLAY_MOE_BACKEND": "upstream"},
    "linear-gemv": {"VLLM_OVERLAY_LINEAR_GEMV": "0"},
    "step-graphs": {"VLLM_OVERLAY_STEP_GRAPHS": "off"},
    "prefill-graphs": {"VLLM_OVERLAY_PREFILL_GRAPHS": "off"},
    "decode-attention": {"VLLM_OVERLAY_DECODE_ATTENTION": "0"},
    "draft-head": {"VLLM_OVERLAY_DRAFT_HEAD": "0"},
    "decode-mhc": {"VLLM_OVERLAY_DECODE_MHC": "0"},
    "step-fusions": {"VLLM_OVERLAY_STEP_FUSIONS": "0"},
    "decode-gdn": {"VLLM_OVERLAY_DECODE_GDN": "0"},
}
