# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4's decode graphs for shorter contexts."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import parsed, whole_number


def _bounds(text: str) -> str | tuple[int, ...] | None:
    if text in ("auto", "off"):
        return text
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
)
