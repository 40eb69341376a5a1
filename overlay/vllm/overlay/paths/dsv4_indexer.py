# SPDX-License-Identifier: Apache-2.0
"""Scoring and top-k for the sparse attention indexer's decode rows."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import choice, parsed, whole_number

INDEXER_BACKENDS = ("auto", "fused", "tiled", "upstream")
# Whether a first start times the fused route. The ranks settle on one result.
CALIBRATE = choice(
    "VLLM_OVERLAY_INDEXER_CALIBRATE",
    ("1", "0"),
    affects_compile_cache=False,
    ranks_must_agree=True,
)
PATH = FastPath(
    "dsv4-indexer",
    "Decode indexer",
    (
        choice(
            "VLLM_OVERLAY_INDEXER_BACKEND",
            INDEXER_BACKENDS,
            affects_compile_cache=True,
            ranks_must_agree=True,
        ),
        CALIBRATE,
        parsed(
            "VLLM_OVERLAY_INDEXER_WORKSPACE_MB",
            "192",
            whole_number,
            "Give a whole number of MiB, such as 192",
            affects_compile_cache=True,
            ranks_must_agree=True,
        ),
    ),
    serves="models with DeepSeek's sparse attention indexer",
    offer=(
        "before_profiling",
        "vllm.model_executor.kernels.attention.dsa.decode_indexer.start.offer",
    ),
    otherwise="upstream",
)
