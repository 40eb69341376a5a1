# SPDX-License-Identifier: Apache-2.0
"""Merge one patch onto the target, and say how that went."""

import re

from vllm_overlay.carry.patch_set.full_patch import FullPatch
from vllm_overlay.carry.rebasing.report import Conflict, Outcome
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.core.applier import apply_to_bytes, fits
from vllm_overlay.core.diff import FileDiff
from vllm_overlay.core.errors import OverlayError

BASE = "refs/overlay/base"
TARGET = "refs/overlay/target"


def original(name: str) -> str:
    """The ref of the patch's commit on the base."""
    return "refs/overlay/patch/" + re.sub(r"[^\w-]", lambda c: f"%{ord(c[0]):x}", name)


def pick(
    scratch: ScratchRepository, entry: FullPatch, failed: list[FullPatch]
) -> Outcome:
    """Commit the patch on HEAD if it merges, and otherwise leave HEAD as it is."""
    if waits := [each.name for each in failed if _builds_on(entry, each)]:
        return Outcome(entry.name, "blocked", blocked_by=waits)
    exact = entry.fits(scratch)
    has_files = all(scratch.read(path) is not None for path in entry.ships)
    # Upstream may well have edited our modules when it took them. For a patch with
    # none, only the merge can tell its lines from those of a similar block.
    if entry.ships and has_files and (not entry.edits or entry.edits_are_in(scratch)):
        return Outcome(entry.name, "upstream")

    if not start_pick(scratch, entry):
        conflicts = [_conflict(scratch, entry, path) for path in scratch.unmerged()]
        scratch.reset()
        files = {conflict.file for conflict in conflicts}
        waits = [each.name for each in failed if files & set(each.edits)]
        if waits and not _fits_bare_base(scratch, entry, files):
            return Outcome(entry.name, "blocked", blocked_by=waits)
        return Outcome(entry.name, "conflicting", conflicts)
    if not finish_pick(scratch, entry):
        return Outcome(entry.name, "upstream")
    return Outcome(entry.name, "clean" if exact else "merged")


def start_pick(scratch: ScratchRepository, entry: FullPatch) -> bool:
    """Merge into the index and the files. Conflicts are left there."""
    try:
        scratch.run("cherry-pick", "--no-commit", original(entry.name))
    except OverlayError:
        if not scratch.unmerged():
            raise
        return False
    return True


def finish_pick(scratch: ScratchRepository, entry: FullPatch) -> bool:
    """Commit the merge, unless it leaves nothing to commit."""
    if not scratch.text("status", "--porcelain"):
        return False
    scratch.commit(entry.commit_header)
    return True


def _builds_on(entry: FullPatch, other: FullPatch) -> bool:
    return other.name in entry.patch.requires or bool({*entry.edits} & {*other.ships})


def _fits_bare_base(
    scratch: ScratchRepository, entry: FullPatch, files: set[str]
) -> bool:
    """Whether the patch can do without the earlier patches' lines in these files."""
    diffs = (diff for diff in entry.patch.diffs if diff.path in files)
    return fits(diffs, lambda path: scratch.blob(BASE, path) or b"")


def _conflict(scratch: ScratchRepository, entry: FullPatch, path: str) -> Conflict:
    base, target = (scratch.blob(f":{stage}", path) for stage in (1, 2))
    if base is None:
        return Conflict(path, [], "upstream has added a file of this name")
    # By contents, because upstream may have renamed the file.
    parent = f"{original(entry.name)}^"
    diffs = [
        diff for diff in entry.patch.diffs if scratch.blob(parent, diff.path) == base
    ]
    hunks = list(enumerate(diffs[0].hunks, 1)) if diffs else []
    if target is None:
        return Conflict(path, [n for n, _ in hunks], "upstream has removed the file")
    clashing = [
        number
        for number, hunk in hunks
        if not _merges(scratch, FileDiff(path, (hunk,)), base, target)
    ]
    return Conflict(path, clashing, "upstream has changed the same lines")


def _merges(
    scratch: ScratchRepository, diff: FileDiff, base: bytes, target: bytes
) -> bool:
    try:
        ours = apply_to_bytes(diff, base) or b""
    except OverlayError:
        return False
    sides = {".git/target": target, ".git/base": base, ".git/ours": ours}
    scratch.write(sides)
    return scratch.succeeds("merge-file", "--stdout", *sides)
