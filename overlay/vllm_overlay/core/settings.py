# SPDX-License-Identifier: Apache-2.0
"""The environment variables that the shim reads before vLLM starts."""

import os
from dataclasses import dataclass
from pathlib import Path

from vllm_overlay.core.errors import OverlayError

PREFIX = "VLLM_OVERLAY_"
_FLAGS = {"": False, "0": False, "false": False, "1": True, "true": True}


@dataclass(frozen=True)
class Settings:
    disabled: tuple[str, ...]
    cache: Path
    allow_untested: bool
    # The directories of private patch sets, in the order in which they apply.
    patch_sets: tuple[Path, ...] = ()

    @classmethod
    def from_environment(cls) -> "Settings":
        names = {name.strip() for name in _get("DISABLE").split(",")} - {""}
        untested = _get("ALLOW_UNTESTED")
        if untested.lower() not in _FLAGS:
            raise OverlayError(f"{PREFIX}ALLOW_UNTESTED is {untested!r}. Use 1 or 0.")
        cache = _get("CACHE") or os.path.join(
            os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm-overlay"
        )
        sets = (entry.strip() for entry in _get("PATCHES").split(os.pathsep))
        return cls(
            disabled=tuple(sorted(names)),
            cache=Path(os.path.expanduser(cache)).resolve(),
            allow_untested=_FLAGS[untested.lower()],
            patch_sets=tuple(dict.fromkeys(map(absolute, filter(None, sets)))),
        )


def absolute(path: str | Path) -> Path:
    """Links stay unresolved, since a Kubernetes volume replaces their targets."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def hide_from_stock_vllm() -> None:
    """Rename our variables to `_VLLM_OVERLAY_*`, which only the shim reads.

    Stock vLLM warns about a `VLLM_*` variable that it does not know, and fails
    under `--fail-on-environ-validation`. Child processes still need the settings.
    """
    for name in [name for name in os.environ if name.startswith(PREFIX)]:
        os.environ[f"_{name}"] = os.environ.pop(name)


def _get(name: str) -> str:
    hidden = os.environ.get(f"_{PREFIX}{name}", "")
    return os.environ.get(PREFIX + name, hidden).strip()
