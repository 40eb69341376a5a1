# SPDX-License-Identifier: Apache-2.0
"""CUDA graphs of the model for steps that have a prefill in them."""

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import parsed, whole_number

_NAMED = {"auto": "auto", "off": 0}
# The fields of vLLM's CompilationConfig that say how large a prefill it captures.
_SIZE_FIELDS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
)

MOST_TOKENS = parsed(
    "VLLM_OVERLAY_PREFILL_GRAPHS",
    "auto",
    lambda text: _NAMED.get(text, whole_number(text)),
    "Use auto, off, or the largest number of tokens to capture, such as 4096",
    affects_compile_cache=False,
    ranks_must_agree=True,
)
PATH = FastPath("prefill-graphs", "Prefill graphs", (MOST_TOKENS,))


def note_capture_sizes(compilation_config: object) -> None:
    """Call this before vLLM fills in its defaults, which hide what the user set."""
    given = any(getattr(compilation_config, name) is not None for name in _SIZE_FIELDS)
    vars(compilation_config).setdefault("_user_set_capture_sizes", given)


def user_set_capture_sizes(compilation_config: object) -> bool:
    return getattr(compilation_config, "_user_set_capture_sizes", True)
