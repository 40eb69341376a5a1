# SPDX-License-Identifier: Apache-2.0
"""`apply --reverse`: work out how to take patches back out of a source tree."""

from vllm_overlay.carry.patch_set.full_patch import FullPatch
from vllm_overlay.carry.repository import messages
from vllm_overlay.carry.repository.checkout import Directory, Step
from vllm_overlay.carry.repository.git import Commit, Git, Header
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.core.errors import OverlayError


def plan_reversal(
    source: Directory, entries: dict[str, FullPatch], names: list[str]
) -> tuple[dict[str, Step], str | None]:
    """Return a revert for each patch, and a commit to go back to instead, if any."""
    commits = source.applied()
    paths = {path for entry in entries.values() for path in entry.paths}
    for commit in commits.values():
        if commit.parents:
            paths.update(source.git.changed(commit.parents[0], commit.id))
    # Where the history shows no commit of ours, the lines are upstream's own.
    unrecorded = [] if source.has_history() else list(reversed(entries))
    order = [name for name in dict.fromkeys([*commits, *unrecorded]) if name in names]

    steps = {}
    with source.copy_of(paths) as scratch:
        for name in order:
            entry, made_by = entries.get(name), commits.get(name)
            if made_by and _is_only(made_by, name):
                _revert(scratch, source.git, made_by, name)
            elif entry and not entry.take_out(scratch):
                _require_absent(entry, scratch, source)
            header = Header(f"Revert the vllm-overlay patch {name}")
            scratch.commit(header)
            if changes := scratch.last_changes():
                marked = messages.with_trailers(header, messages.REVERTED, name)
                steps[name] = Step(marked, changes, scratch.last_modes())
    return steps, _rewind_point(source, entries, commits, list(steps))


def _is_only(commit: Commit, name: str) -> bool:
    """Not a squash of several patches, and not the edge of a shallow clone."""
    named = messages.trailers(commit.header.message, messages.APPLIED)
    return len(commit.parents) == 1 and named == (name,)


def _revert(scratch: ScratchRepository, git: Git, commit: Commit, name: str) -> None:
    """Revert the commit itself, which may be of an older release of the patch."""
    parent = commit.parents[0]
    paths = git.changed(parent, commit.id)
    copy = scratch.copy_change(git, parent, commit.id, paths, commit.header)
    if not scratch.succeeds("revert", "--no-commit", copy):
        raise OverlayError(
            f"cannot reverse {name}: later commits changed its lines in "
            f"{', '.join(scratch.unmerged())}. Nothing changed. Run `git revert "
            f"{commit.id[:10]}` in {git.root}, and resolve the conflicts."
        )


def _require_absent(
    entry: FullPatch, scratch: ScratchRepository, source: Directory
) -> None:
    traces = [path for path in entry.ships if scratch.read(path) is not None]
    if entry.edits_are_in(scratch):
        traces += entry.edits
    if traces:
        raise OverlayError(
            f"cannot reverse {entry.name}: {source.root} holds an edited or older "
            "version of it, and no commit to revert. Nothing changed. Use the release "
            "of vllm-overlay that applied it, or unpack vLLM again."
        )


def _rewind_point(
    source: Directory,
    entries: dict[str, FullPatch],
    commits: dict[str, Commit],
    names: list[str],
) -> str | None:
    """Drop the commits if nothing is lost: they are on top, unedited and unpushed."""
    if not names or not set(names) <= set(commits) & set(entries):
        return None
    point = source.git.resolve("HEAD")
    for name in names:
        commit, entry = commits[name], entries[name]
        unedited = commit.header.message == entry.commit_header.message
        if not (commit.id == point and unedited and entry.made(source.git, commit)):
            return None
        point = commit.parents[0]
    pushed = source.git.text("for-each-ref", "--contains", commit.id, "refs/remotes")
    return None if pushed else point
