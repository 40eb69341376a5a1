# SPDX-License-Identifier: Apache-2.0
"""Put one patch on top of the installed vLLM and the changes so far, in memory."""

from dataclasses import replace
from pathlib import PurePosixPath

from vllm_overlay.core.applier import Changes, apply_diffs
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.evidence import require_own_place
from vllm_overlay.core.install import Install
from vllm_overlay.core.patch import check_root
from vllm_overlay.core.payload import Payload
from vllm_overlay.core.series import Series
from vllm_overlay.core.upstream import changed

DECLARATIONS = "vllm/overlay/paths/"


class Misfit(OverlayError):
    """The patch is sound, but not for these files."""


def edits_of(payload: Payload, install: Install, changes: Changes) -> Changes:
    read = changed(install, changes)
    try:
        check_root(payload.diffs, install.package)
        edits = apply_diffs(payload.diffs, read)
        require_own_place(payload.diffs, read)
    except OverlayError as error:
        raise Misfit(str(error)) from None
    return edits


def new_files(
    name: str,
    payload: Payload,
    series: Series,
    install: Install,
    changes: Changes,
    strictly: bool,
) -> Changes:
    """Those that the install lacks. Unless `strictly`, it may have other versions."""
    files: Changes = {}
    for path, source in payload.files.items():
        data, installed = series.shipped(name, source), install.read(path)
        if changes.get(path, data) != data and installed is None:
            raise OverlayError(
                f"patch {name} ships {path}, and an earlier patch has another "
                "file of that name. Rename it, or change that file with a diff."
            )
        if installed is None:
            files[path] = data
        elif strictly and installed != data:
            raise Misfit(
                f"it ships {path}, but vLLM already has another file of that name"
            )
    return files


def declarations(payload: Payload) -> Payload:
    """A patch that is left out still declares its variables, so vLLM accepts them."""
    files = payload.files.items()
    declared = {path: source for path, source in files if path.startswith(DECLARATIONS)}
    return replace(payload, files=declared)


def check_places(own: Changes, install: Install, changes: Changes) -> None:
    """No path can be both a file and a directory, once `own` is among the changes."""
    after = changes | own
    read = changed(install, after)
    for path in (path for path, data in own.items() if data is not None):
        others = [*after]
        if (install.package / path.removeprefix("vllm/")).is_dir():
            others += (f"vllm/{name}" for name in install.files)
        if any(p.startswith(f"{path}/") and read(p) is not None for p in others):
            raise Misfit(f"it adds the file {path}, which is a directory")
    for parent in sorted({str(each) for p in own for each in PurePosixPath(p).parents}):
        below = [p for p in own if p.startswith(f"{parent}/") and own[p] is not None]
        if below and read(parent) is not None:
            raise Misfit(f"it adds {below[0]}, but {parent} is a file")
