# SPDX-License-Identifier: Apache-2.0
"""The environment variables that the shim reads before vLLM starts."""

import os
from dataclasses import dataclass
from pathlib import Path

from vllm_overlay.core.errors import OverlayError

PREFIX = "VLLM_OVERLAY_"
_FLAGS = dict.fromkeys(("", "0", "false", "off", "no"), False)
_FLAGS |= dict.fromkeys(("1", "true", "on", "yes"), True)


@dataclass(frozen=True)
class Settings:
    disabled: tuple[str, ...]
    cache: Path
    allow_untested: bool
    # The directories of private patch sets, in the order in which they apply.
    patch_sets: tuple[Path, ...] = ()
    required: tuple[str, ...] = ()
    # Whether an unsupported vLLM may run without those of our patches that do not fit.
    allow_partial: bool = False

    @classmethod
    def from_environment(cls) -> "Settings":
        names = {"all" if n.lower() == "all" else n for n in _names("DISABLE")}
        untested = _get("ALLOW_UNTESTED")
        if untested.lower() not in (*_FLAGS, "partial"):
            raise OverlayError(
                f"{PREFIX}ALLOW_UNTESTED is {untested!r}. Use 1 or 0, or partial."
            )
        cache = _get("CACHE") or os.path.join(
            os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm-overlay"
        )
        if (cache := os.path.expanduser(cache)).startswith("~") and "all" not in names:
            raise OverlayError(
                f"the cache would be {cache}, but there is no such home directory. Set "
                f"{PREFIX}CACHE to a writable directory."
            )
        return cls(
            disabled=tuple(sorted(names)),
            cache=Path(cache).resolve(),
            allow_untested=_FLAGS.get(untested.lower(), True),
            patch_sets=private_directories(),
            required=tuple(sorted(_names("REQUIRE"))),
            allow_partial=untested.lower() == "partial",
        )


def private_directories() -> tuple[Path, ...]:
    entries = (entry.strip() for entry in _get("PATCHES").split(os.pathsep))
    return tuple(dict.fromkeys(map(absolute, filter(None, entries))))


def overlay_above(package: Path) -> Path:
    """The directory that holds this package, by a name that stays valid.

    A Kubernetes volume links to a directory `..DATE`, which its next update removes.
    """
    given = absolute(package).parent
    for found in (given.resolve(), given, package.resolve().parent):
        is_passing = any(part.startswith("..") for part in found.parts)
        if not is_passing and (found.parent / "patches").is_dir():
            return found
    return given.resolve()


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


def _names(variable: str) -> set[str]:
    return {name.strip() for name in _get(variable).split(",")} - {""}


def _get(name: str) -> str:
    hidden = os.environ.get(f"_{PREFIX}{name}", "")
    return os.environ.get(PREFIX + name, hidden).strip()
