# SPDX-License-Identifier: Apache-2.0
"""Read the patch set back from the commits of a checkout."""

import re

from vllm_overlay.carry.patch_set.full_patch import FullPatch
from vllm_overlay.carry.repository import messages
from vllm_overlay.carry.repository.git import Commit, Git
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.patch import trailers

_UNSQUASHED = ("fixup! ", "squash! ", "amend! ")
_NAME = re.compile(r"[a-z0-9][a-z0-9-]*")


def patch_commits(git: Git, entries: dict[str, FullPatch]) -> dict[str, Commit]:
    """The first patch's commit and those after it, oldest first, by patch name."""
    applied = messages.applied_commits(git)
    first = next(reversed(applied.values()), None) or git.commits("-1", "HEAD")[0]
    if not applied and not _recognise(git, first, entries, applied):
        raise OverlayError(
            f"{git.root} has no commit of the overlay. Run scripts/apply.sh first."
        )
    while first.parents:
        (earlier,) = git.commits("-1", first.parents[0])
        if not _recognise(git, earlier, entries, applied):
            break
        first = earlier

    found: dict[str, Commit] = {}
    for commit in reversed(
        git.commits("HEAD", *(f"^{each}" for each in first.parents))
    ):
        name = _name_of(git, commit, entries, applied)
        if name is None:
            continue
        is_valid = name in entries or (_NAME.fullmatch(name) and name != "all")
        if name in found or not is_valid:
            raise OverlayError(
                f"commit {commit} needs another patch name than {name!r}. Give it a "
                f"trailer `{messages.APPLIED}: some-name`, with a name of its own."
            )
        found[name] = commit
    return found


def _name_of(
    git: Git, commit: Commit, entries: dict[str, FullPatch], applied: dict[str, Commit]
) -> str | None:
    """The patch that the commit is, or None if it is to be passed over."""
    message = commit.header.message
    names = trailers(message, messages.APPLIED)
    if len(commit.parents) != 1 or len(names) > 1:
        raise OverlayError(
            f"commit {commit} is a merge, a squash of patches or the edge of a shallow "
            "clone. Patches need a straight history with one commit each."
        )
    if message.startswith(_UNSQUASHED):
        raise OverlayError(
            f"commit {commit} is not squashed yet. Run `git rebase -i --autosquash`."
        )
    if trailers(message, messages.REVERTED):
        return None
    if names:
        return names[0] if applied.get(names[0]) == commit else None
    if name := _recognise(git, commit, entries, applied):
        return name
    paths = git.changed(commit.parents[0], commit.id)
    if not any(path.startswith("vllm/") for path in paths):
        print(f"Left out {commit}: it changes nothing in the vllm package.")
        return None
    return name_after(commit.header.subject)


def name_after(subject: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", subject.lower())[:6])


def _recognise(
    git: Git, commit: Commit, entries: dict[str, FullPatch], applied: dict[str, Commit]
) -> str | None:
    """Know a reworded commit, which has lost its trailer, by the files that it adds."""
    if len(commit.parents) != 1 or trailers(commit.header.message, messages.APPLIED):
        return None
    options = ("-r", "--name-only", "--diff-filter=A", commit.parents[0], commit.id)
    added = set(git.paths("diff-tree", *options))
    for name, entry in entries.items():
        if name not in applied and added & set(entry.ships):
            return name
    return None
