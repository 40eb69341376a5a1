# SPDX-License-Identifier: Apache-2.0
"""Make child processes run the same overlay as their parent, or refuse to start."""

import hashlib
import os
import sys
from collections.abc import MutableMapping
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import Merge
from vllm_overlay.core.series import Series
from vllm_overlay.core.settings import Settings
from vllm_overlay.core.text import encode

# "<hash of what was asked for>:<digest that resulted>"
PARENT = "_VLLM_OVERLAY_PARENT"
# Tells `vllm/overlay_ranks.py` what to put on the PYTHONPATH of Ray actors.
HOME = "_VLLM_OVERLAY_HOME"


def put_on_path(overlay: Path, environment: MutableMapping[str, str]) -> None:
    """Put the overlay first on PYTHONPATH, by a name that survives a `cd`."""
    entries = environment.get("PYTHONPATH", "")
    others = [
        entry
        for entry in (entries.split(os.pathsep) if entries else [])
        if Path(entry).resolve() != overlay
    ]
    environment["PYTHONPATH"] = os.pathsep.join([str(overlay), *others])


def inherit_and_pass_on(series: Series, settings: Settings, merge: Merge) -> None:
    sets = os.pathsep.join(map(str, settings.patch_sets))
    asked = repr((series.overlay, merge.install.package, settings.disabled, sets))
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
    os.environ[HOME] = str(series.overlay)
    put_on_path(series.overlay, os.environ)
    if "VLLM_OVERLAY_CACHE" in os.environ:
        os.environ["VLLM_OVERLAY_CACHE"] = str(settings.cache)
    if "VLLM_OVERLAY_PATCHES" in os.environ:
        os.environ["VLLM_OVERLAY_PATCHES"] = sets
    # vLLM starts helpers with `python -m`, which looks in the working directory
    # first. Inside a vLLM checkout, they would run unpatched.
    if os.path.isfile("vllm/__init__.py"):
        os.environ["PYTHONSAFEPATH"] = "1"
