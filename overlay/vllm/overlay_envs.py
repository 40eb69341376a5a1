# SPDX-License-Identifier: Apache-2.0
"""The overlay's environment variables, which `vllm.envs` registers as its own.

Every registered variable is a factor of the torch.compile cache key, and is
accepted by `--fail-on-environ-validation`.
"""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

MOE_BACKENDS = ("auto", "gemv", "upstream", "deepgemm")
INDEXER_BACKENDS = ("auto", "fused", "tiled", "upstream")


def read_manifest() -> dict[str, Any]:
    """The digest and the patches of this merged tree. Empty in a patched checkout."""
    manifest = Path(__file__).with_name("overlay_manifest.json")
    return json.loads(manifest.read_bytes()) if manifest.exists() else {}


def moe_table_directories() -> tuple[Path, Path]:
    """Where the user's MoE calibration tables are, and where the shipped ones are."""
    from vllm import envs

    own = os.environ.get("VLLM_OVERLAY_MOE_TABLES", "").strip()
    return (
        Path(os.path.expanduser(own or f"{envs.VLLM_CONFIG_ROOT}/overlay")),
        # Beside vLLM's tile configs: its setup.py packages that directory's JSON.
        Path(__file__).parent / "model_executor/layers/fused_moe/configs",
    )


def _moe_tables_digest() -> str:
    hasher = hashlib.sha256()
    for directory in moe_table_directories():
        # A table that cannot be read is reported where it is needed.
        with suppress(OSError):
            for table in sorted(directory.glob("dispatch-*.json")):
                hasher.update(table.read_bytes())
    return hasher.hexdigest()[:16]


def _parsed(
    name: str, default: str, parse: Callable[[str], object | None], fix: str
) -> Callable[[], object]:
    """Return a variable's getter. `parse` gives None for text that it rejects."""

    def get() -> object:
        value = parse(os.environ.get(name, "").strip().lower() or default)
        if value is None:
            raise ValueError(f"{name} is {os.environ[name]!r}. {fix}.")
        return value

    # Report a typo at import, not minutes later when the weights have loaded.
    get()
    return get


def _choice(name: str, choices: tuple[str, ...]) -> Callable[[], object]:
    """The default is the first choice."""
    known = dict(zip(choices, choices, strict=True))
    return _parsed(name, choices[0], known.get, f"Use one of {', '.join(choices)}")


def _whole_number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _buckets(text: str) -> str | tuple[int, ...] | None:
    if text in ("auto", "off"):
        return text
    bounds = {_whole_number(word) or 0 for word in text.replace(",", " ").split()}
    return tuple(sorted(bounds)) if bounds and all(bounds) else None


overlay_variables: dict[str, Callable[[], object]] = {
    # Read-only: it comes from the tree, whatever the environment says.
    "VLLM_OVERLAY_DIGEST": lambda: read_manifest().get("digest"),
    # The shim has already acted on these, and the digest covers their effect. Their
    # text, such as the cache's location, must not invalidate compiled graphs.
    "VLLM_OVERLAY_ALLOW_UNTESTED": lambda: None,
    "VLLM_OVERLAY_CACHE": lambda: None,
    "VLLM_OVERLAY_DISABLE": lambda: None,
    # Which path runs block-FP8 MoE layers; "auto" follows the calibration table.
    "VLLM_OVERLAY_MOE_BACKEND": _choice("VLLM_OVERLAY_MOE_BACKEND", MOE_BACKENDS),
    # Likewise, the tables' contents count, and their location does not.
    "VLLM_OVERLAY_MOE_TABLES": lambda: None,
    "VLLM_OVERLAY_MOE_TABLES_DIGEST": _moe_tables_digest,
    # Which route scores the sparse attention indexer's decode rows.
    "VLLM_OVERLAY_INDEXER_BACKEND": _choice(
        "VLLM_OVERLAY_INDEXER_BACKEND", INDEXER_BACKENDS
    ),
    "VLLM_OVERLAY_INDEXER_WORKSPACE_MB": _parsed(
        "VLLM_OVERLAY_INDEXER_WORKSPACE_MB",
        "192",
        _whole_number,
        "Give a whole number of MiB, such as 192",
    ),
    # Whether DeepSeek-V4 does without DeepGEMM and FlashMLA; "auto" is before Hopper.
    "VLLM_OVERLAY_DSV4_PORTABLE": _choice(
        "VLLM_OVERLAY_DSV4_PORTABLE", ("auto", "1", "0")
    ),
    "VLLM_OVERLAY_CONTEXT_BUCKETS": _parsed(
        "VLLM_OVERLAY_CONTEXT_BUCKETS",
        "auto",
        _buckets,
        "Use auto, off, or numbers of tokens above 0, such as 2048,16384",
    ),
}
