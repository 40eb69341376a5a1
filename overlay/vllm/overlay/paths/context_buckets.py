# SPDX-License-Identifier: Apache-2.0
"""Decode graphs for shorter contexts, for models with a sparse attention indexer."""

import re
import warnings

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import parsed, whole_number


def _bounds(text: str) -> str | tuple[int, ...] | None:
    if text in ("auto", "off"):
        return text
    if re.search(r"\b\d{1,3},\d{3}\b", text):
        warnings.warn(
            f"VLLM_OVERLAY_CONTEXT_BUCKETS is {text!r}, and each comma starts another "
            "bound. Write 16384, not 16,384; to mean both, write 16, 384.",
            stacklevel=1,
        )
    bounds = {whole_number(word) or 0 for word in text.replace(",", " ").split()}
    return tuple(sorted(bounds)) if bounds and all(bounds) else None


PATH = FastPath(
    "context-buckets",
    "Context buckets",
    (
        parsed(
            "VLLM_OVERLAY_CONTEXT_BUCKETS",
            "auto",
            _bounds,
            "Use auto, off, or numbers of tokens above 0, such as 2048,16384",
            affects_compile_cache=True,
            ranks_must_agree=True,
        ),
    ),
    serves="DeepSeek-V3.2, V4, V4.1 and GLM-5",
)
