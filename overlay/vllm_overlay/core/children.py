# SPDX-License-Identifier: Apache-2.0
"""Make child processes run the same overlay as their parent, or refuse to start."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.settings import Settings
from vllm_overlay.core.text import encode

if TYPE_CHECKING:
    from vllm_overlay.core.merge import Merge
    from vllm_overlay.core.series import Series

# "<hash of what was asked for>:<digest that resulted>"
PARENT = "_VLLM_OVERLAY_PARENT"
# Tells `vllm/overlay_ranks.py` what to put on the PYTHONPATH of Ray actors.
HOME = "_VLLM_OVERLAY_HOME"
# Three lines: the parent's stamp, its log line, and the tree that it has verified.
_TREE = "_VLLM_OVERLAY_TREE"


def stamp(overlay: Path, install: Path, settings: Settings) -> str:
    """A hash that changes with the settings, and with any file of the patch sets."""
    listing = [repr((overlay, install, settings)), *_files(overlay / "vllm")]
    for directory in (overlay.parent / "patches", *settings.patch_sets):
        listing += _files(directory, r"vllm$|\d")
    return hashlib.sha256(encode("\0".join(sorted(listing)))).hexdigest()[:16]


def _files(directory: Path | str, enter: str = r"(?!\.|__pycache__)") -> Iterator[str]:
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_file():
                status = entry.stat()
                yield f"{entry.path} {status.st_size} {status.st_ctime_ns}"
            elif re.match(enter, entry.name):
                yield from _files(entry.path)


def share_tree(own_stamp: str, summary: str, tree: Path) -> None:
    os.environ[_TREE] = f"{own_stamp}\n{summary}\n{tree}"


def parents_tree(own_stamp: str) -> tuple[str, Path] | None:
    """The parent's log line and tree, if this process would arrive at the same."""
    found = os.environ.get(_TREE, "").split("\n", 2)
    if PARENT in os.environ and found[0] == own_stamp:
        return found[1], Path(found[2])
    return None


def put_on_path(overlay: Path, environment: MutableMapping[str, str]) -> None:
    """Put the overlay first on PYTHONPATH, by a name that survives a `cd`."""
    if os.pathsep in str(overlay):
        raise OverlayError(
            f"the overlay is in {overlay}, and PYTHONPATH cannot hold a path with "
            f"{os.pathsep!r}. Move it to a directory without one."
        )
    entries = environment.get("PYTHONPATH", "")
    others = [
        entry
        for entry in (entries.split(os.pathsep) if entries else [])
        if Path(entry).resolve() != overlay.resolve()
    ]
    environment["PYTHONPATH"] = os.pathsep.join([str(overlay), *others])


def inherit_and_pass_on(series: Series, settings: Settings, merge: Merge) -> None:
    sets = (series.overlay, *settings.patch_sets)
    asked = repr((sets, merge.install.package, settings.disabled))
    request = hashlib.sha256(encode(asked)).hexdigest()[:16]
    digest = merge.digest or "stock"
    parent_request, _, parent_digest = os.environ.get(PARENT, "").partition(":")
    # A plain subprocess with settings of its own is a separate run, as in an A/B.
    same_run = request == parent_request or "--multiprocessing-fork" in sys.orig_argv
    if parent_digest and same_run and digest != parent_digest:
        raise OverlayError(
            f"this process would run {digest}, but its parent runs {parent_digest}. "
            "The patches, the overlay files or VLLM_OVERLAY_DISABLE changed after the "
            "parent imported vllm. Restart the parent process."
        )
    os.environ[PARENT] = f"{request}:{digest}"
    os.environ.pop(_TREE, None)
    pass_on(series.overlay, settings)


def pass_on(overlay: Path, settings: Settings) -> None:
    """Set the variables that lead a child here, from whichever directory it runs in."""
    os.environ[HOME] = str(overlay)
    put_on_path(overlay, os.environ)
    if "VLLM_OVERLAY_CACHE" in os.environ:
        os.environ["VLLM_OVERLAY_CACHE"] = str(settings.cache)
    if "VLLM_OVERLAY_PATCHES" in os.environ:
        sets = map(str, settings.patch_sets)
        os.environ["VLLM_OVERLAY_PATCHES"] = os.pathsep.join(sets)
    # vLLM starts helpers with `python -m`, which looks in the working directory
    # first. Inside a vLLM checkout, they would run unpatched.
    if os.path.isfile("vllm/__init__.py"):
        os.environ["PYTHONSAFEPATH"] = "1"
