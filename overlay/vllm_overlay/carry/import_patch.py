# SPDX-License-Identifier: Apache-2.0
"""`import`: turn a diff, some commits or a pull request into a private patch."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

from vllm_overlay.carry.importing.change import Change, find_change
from vllm_overlay.carry.patch_set import versions, writing
from vllm_overlay.carry.patch_set.full_patch import (
    FullPatch,
    load_patches,
    patch_from_commit,
)
from vllm_overlay.carry.patch_set.stack import load_stack, open_sets
from vllm_overlay.carry.repository import messages
from vllm_overlay.carry.repository.journal import Journal
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.carry.repository.transaction import editing, write_files
from vllm_overlay.core.applier import fits
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.fitting import check_places
from vllm_overlay.core.install import Install
from vllm_overlay.core.merge import Merge, merge
from vllm_overlay.core.patch import check_root
from vllm_overlay.core.private import PrivateSet, check_name, owners
from vllm_overlay.core.series import Series
from vllm_overlay.core.settings import Settings, absolute
from vllm_overlay.core.upstream import changed


def import_patch(
    source: str, into: Path, name: str | None, upstream: str, checkout: Path
) -> None:
    if (root := absolute(into)).exists() and not root.is_dir():
        raise OverlayError(f"{into} is a file. Give --into a directory.")
    with editing(root):
        _import(source, into, name, upstream, checkout)


def _import(
    source: str, into: Path, name: str | None, upstream: str, checkout: Path
) -> None:
    settings, target = Settings.from_environment(), PrivateSet(absolute(into))
    Journal(target.root).recover()
    listed = [*settings.patch_sets, target.root]
    position = listed.index(target.root)
    below = (*listed[:position], *([] if target.is_empty() else [target.root]))
    sets = open_sets(Series.default(), below)
    served = _served(sets, replace(settings, patch_sets=below))
    release = served.vllm_version.partition("+")[0]
    later = (PrivateSet(each) for each in listed[position:] if each != target.root)
    taken = owners([*sets, *later])

    with tempfile.TemporaryDirectory(prefix="vllm-overlay-") as work:
        try:
            change = find_change(source, checkout, upstream, Path(work))
            check_name(name := (name or change.name).strip(), "Give another --name")
            if name in taken:
                raise OverlayError(
                    f"{taken[name].directory} already has a patch named {name}. Give "
                    "another --name, or remove that patch first"
                )
            requires = _declared(change, served)
            entry = _merged(change, name, requires, served, load_stack(sets, release))
        except OverlayError as error:
            cause = str(error).rstrip(".")
            raise OverlayError(
                f"cannot import {source}: {cause}. Nothing was written."
            ) from None
    if entry is None:
        print(f"vLLM {release} with the patches already has {source}. Nothing to do.")
        return

    target = target.for_version(release)
    new = load_patches(target) | {name: entry}
    changes = versions.with_release(target, release, new)
    writing.spare_unlisted(target, new, changes)
    written = write_files(target.root, changes)
    for path in change.left_out:
        print(f"Left out {path}: an install does not have it.")
    for path in written:
        print("wrote" if (target.root / path).exists() else "removed", into / path)
    if target.root not in settings.patch_sets:
        print(f"To serve it, add {target.root} to VLLM_OVERLAY_PATCHES.")


def _served(sets: list[Series], settings: Settings) -> Merge:
    """The vLLM that the new patch will go on top of."""
    disabled = tuple(set(settings.disabled) & set(owners(sets)))
    return merge(sets[0], Install.find(), replace(settings, disabled=disabled))


def _declared(change: Change, served: Merge) -> list[str]:
    """The patches that its `Requires:` lines name. Commits also use them for prose."""
    known = [patch.name for patch in served.patches]
    for name in (name for name in change.requires if name not in known):
        if re.fullmatch(r"[a-z][\w.-]*", name) and not change.is_foreign:
            raise OverlayError(
                f"it requires {name}, which is not a patch before it. Import that "
                "first, or correct its Requires: line"
            )
        print(f"Left out the line `Requires: {name}`: no patch has that name.")
    return [name for name in change.requires if name in known]


def _merged(
    change: Change,
    name: str,
    requires: list[str],
    served: Merge,
    earlier: dict[str, FullPatch],
) -> FullPatch | None:
    """None if the change is there already."""
    if not change.touched:
        raise OverlayError("it changes nothing in the vllm package")
    install, read = served.install, changed(served.install, served.changes)
    check_root(change.diffs, install.package)
    check_places(change.touched, install, served.changes)
    files = {path: read(path) for path in change.touched}
    executables = set(filter(served.is_executable, files))
    with ScratchRepository.holding(files, executables) as scratch:
        if conflicts := change.merge(scratch):
            raise OverlayError(_how_to_resolve(conflicts, served.vllm_version))
        header = replace(change.header, message=change.header.subject)
        header = messages.with_trailers(header, "Imported-From", change.origin)
        scratch.commit(header)
        if not scratch.last_changes():
            return None
        entry = patch_from_commit(scratch, scratch.commits("-1", "HEAD")[0], name, ())
    if not fits(entry.patch.diffs, install.read):
        # Its context has lines of other patches, so it must be disabled with them.
        requires = requires + [
            other.name
            for other in earlier.values()
            if other.name in served.names("applied") and {*other.paths} & {*entry.edits}
        ]
    header = messages.with_trailers(entry.header, "Requires", *dict.fromkeys(requires))
    return entry.with_message(header, entry.ships)


def _how_to_resolve(conflicts: list[str], version: str) -> str:
    return (
        f"it conflicts with vLLM {version} and the patches in {', '.join(conflicts)}. "
        f"To resolve that, check out v{version} of vLLM and run `vllm-overlay apply` "
        "on it. Make the change there as one commit, with `git cherry-pick` or `git "
        "apply --3way`. Then import HEAD^..HEAD, with --checkout naming that checkout"
    )
