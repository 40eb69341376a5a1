# SPDX-License-Identifier: Apache-2.0
"""CUDA graphs of the work before and after the model in a decode step."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import parsed, whole_number

# The largest batch that gets graphs. Above it, the GPU sets the pace anyway.
_NAMED = {"auto": 32, "off": 0}

MOST_REQUESTS = parsed(
    "VLLM_OVERLAY_STEP_GRAPHS",
    "auto",
    lambda text: _NAMED.get(text, whole_number(text)),
    "Use auto, off, or the largest number of requests to capture, such as 64",
    affects_compile_cache=False,
    ranks_must_agree=True,
)
PATH = FastPath("step-graphs", "Step graphs", (MOST_REQUESTS,))
