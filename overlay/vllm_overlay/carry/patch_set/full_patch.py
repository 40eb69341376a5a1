# SPDX-License-Identifier: Apache-2.0
"""A patch together with the files that it ships, and its form as a commit."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse

from vllm_overlay.carry.patch_set.rendering import render
from vllm_overlay.carry.repository import messages
from vllm_overlay.carry.repository.git import Commit, Git, GitError, Header
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.core.applier import apply_diffs, fits, modes_after
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.evidence import is_missing, require_own_place
from vllm_overlay.core.fitting import Misfit
from vllm_overlay.core.patch import (
    SIGNATURE,
    Patch,
    load_patch,
    message_of,
    parse_patch,
)
from vllm_overlay.core.paths import check_path, is_left_out
from vllm_overlay.core.series import Series
from vllm_overlay.core.text import MAX_BYTES, decode

FORMAT_PATCH = (
    "format-patch",
    "-1",
    "--always",
    "--stdout",
    "--zero-commit",
    "--no-numbered",
    "--no-renames",
    "--full-index",
    f"--signature={SIGNATURE}",
)
_PLAIN_MODES = {"000000", "100644", "100755"}


@dataclass(frozen=True)
class FullPatch:
    """A patch file, its parsed commit message, and the contents of its new files."""

    patch: Patch
    header: Header
    ships: dict[str, bytes]

    @property
    def name(self) -> str:
        return self.patch.name

    @property
    def edits(self) -> list[str]:
        return list(dict.fromkeys(p for diff in self.patch.diffs for p in diff.paths))

    @property
    def paths(self) -> list[str]:
        return [*self.edits, *self.ships]

    @property
    def commit_header(self) -> Header:
        return messages.with_trailers(self.header, messages.APPLIED, self.name)

    def with_message(self, header: Header, ships: dict[str, bytes]) -> "FullPatch":
        """The same edits to upstream files, with another message and other modules."""
        if (header, set(ships)) == (self.header, set(self.ships)):
            return replace(self, ships=ships)
        with ScratchRepository.holding({}) as scratch:
            scratch.commit(messages.with_trailers(header, "Ships", *sorted(ships)))
            heading = decode(scratch.run(*FORMAT_PATCH, "--no-signature"))
        old, message = self.patch.unsigned, message_of(self.patch.unsigned)
        summary = re.search(r"^---$", message, re.MULTILINE)
        changes = old[summary.start() if summary else len(message) :]
        text = f"{heading}{changes}-- \n{SIGNATURE}\n\n"
        patch = parse_patch(self.name, text, private=self.patch.is_relative)
        return FullPatch(patch, header, ships)

    def fits(self, scratch: ScratchRepository, *options: str) -> bool:
        """Whether the edits to upstream files would apply exactly."""
        diff = render(self.patch.diffs)
        return not self.edits or scratch.succeeds(
            "apply", "--check", *options, stdin=diff
        )

    def edits_are_in(self, scratch: ScratchRepository) -> bool:
        return self.fits(scratch, "--reverse") and not self.is_missing(scratch)

    def is_missing(self, scratch: ScratchRepository) -> bool:
        """Whether the edits would apply, and not only to a twin of their place."""
        return is_missing(self.patch.diffs, scratch.read)

    def apply(self, scratch: ScratchRepository) -> None:
        """Change the scratch repository's files, or raise Misfit and change none."""
        for path, data in self.ships.items():
            if scratch.read(path) not in (None, data):
                raise Misfit(f"{path} already exists, with other contents")
        try:
            if fits(self.patch.diffs, scratch.read):
                require_own_place(self.patch.diffs, scratch.read)
        except OverlayError as error:
            raise Misfit(str(error)) from None
        self._git_apply(scratch)
        scratch.write(self.ships)

    def take_out(self, scratch: ScratchRepository) -> bool:
        """Undo `apply`, if this very version of the patch is there."""
        same = all(scratch.read(path) == data for path, data in self.ships.items())
        if not (same and self.fits(scratch, "--reverse")):
            return False
        self._git_apply(scratch, "--reverse")
        scratch.write(dict.fromkeys(self.ships))
        return True

    def made(self, git: Git, commit: Commit) -> bool:
        """Whether the commit's changes are this patch's, wherever they landed."""
        if len(commit.parents) != 1:
            return False
        parent = commit.parents[0]
        try:
            edited = apply_diffs(self.patch.diffs, partial(git.blob, parent))
        except OverlayError:
            return False
        before, after = (git.executables(at, edited) for at in (parent, commit.id))
        modes = modes_after(self.patch.diffs, before.__contains__)
        expected = edited | self.ships
        changed = filterfalse(is_left_out, git.changed(parent, commit.id))
        return (
            set(changed) <= set(expected)
            and git.blobs(commit.id, expected) == expected
            and all(
                modes.get(path, path in before) == (path in after)
                for path, data in edited.items()
                if data is not None
            )
        )

    def _git_apply(self, scratch: ScratchRepository, *options: str) -> None:
        try:
            if self.edits:
                scratch.run("apply", *options, stdin=render(self.patch.diffs))
        except GitError as error:
            places = re.findall(r"patch failed: (.*):(\d+)", str(error))
            hunks = (f"the hunk at line {line} of {path}" for path, line in places)
            reason = str(error).partition("error: ")[2]
            raise Misfit(
                f"{' and '.join(hunks)} does not match" if places else reason
            ) from None


# The patches by name, for each supported release, newest first.
Releases = dict[str, dict[str, FullPatch]]


def load_patches(series: Series) -> dict[str, FullPatch]:
    """The patches of one release, less those that require a patch which it lacks."""
    entries: dict[str, FullPatch] = {}
    lacking = set(series.patches()) - set(series.patch_files())
    with ScratchRepository.holding({}) as scratch:
        for name, file in series.patch_files().items():
            patch = load_patch(file, series.private)
            if lacking & set(patch.requires):
                lacking.add(name)
                continue
            ships = {path: series.shipped(name, path) for path in patch.ships}
            entries[name] = FullPatch(patch, messages.header_of(patch, scratch), ships)
    if not series.private:  # Those may require the patches of other sets.
        check_order(entries, series)
    return entries


def load_releases(series: Series) -> Releases:
    return {
        release: load_patches(series.for_version(release))
        for release in series.releases()
    }


def check_order(
    entries: dict[str, FullPatch], series: Series, present: Iterable[str] = ()
) -> None:
    earlier = {*series.upstreamed(), *present}
    for name, entry in entries.items():
        if missing := set(entry.patch.requires) - earlier:
            raise OverlayError(
                f"patch {name} requires {', '.join(sorted(missing))}, which is not a "
                "patch before it. Correct its Requires: trailer, or the order."
            )
        earlier.add(name)


def reuse(
    git: Git,
    commit: Commit,
    name: str,
    known: Iterable[FullPatch],
    private: bool = False,
) -> FullPatch:
    """The commit as a patch: one of the known ones, if that gives the same result.

    Hunks that merely landed on other lines are no edit, so releases share that file.
    """
    known = list(known)
    modules = {path for each in known for path in each.ships}
    if private or any(
        diff.creates or diff.source for e in known for diff in e.patch.diffs
    ):
        entry = patch_from_commit(git, commit, name, modules)
    else:
        entry = patch_from_commit(git, commit, name)
    for candidate in known:
        if replace(candidate, ships=entry.ships).made(git, commit):
            # A bare diff has no date, and its commit got that of the day.
            date = candidate.header.date and entry.header.date
            return candidate.with_message(replace(entry.header, date=date), entry.ships)
    return entry


def patch_from_commit(
    git: Git, commit: Commit, name: str, modules: Collection[str] | None = None
) -> FullPatch:
    """New files become shipped files, and edits to others become the diff.

    If `modules` is given, only those and binary files are shipped. The diff then holds
    the other new files, and leaves out what an install does not have.
    """
    try:
        return _from_commit(git, commit, name, modules)
    except GitError:
        raise
    except OverlayError as error:
        raise OverlayError(
            f"commit {commit} cannot be a patch: {error}. Amend the commit."
        ) from None


def changed_files(git: Git, old: str, new: str) -> list[str]:
    """The paths that differ between two commits. A link among them is an error."""
    raw = git.paths("diff-tree", "-r", "--no-renames", old, new)
    for status, path in zip(raw[::2], raw[1::2], strict=True):
        if set(status[1:].split()[:2]) - _PLAIN_MODES and not is_left_out(path):
            raise OverlayError(f"{path} is a link, which is not supported")
    return raw[1::2]


def _from_commit(
    git: Git, commit: Commit, name: str, modules: Collection[str] | None
) -> FullPatch:
    if len(commit.parents) != 1:
        raise OverlayError("it must have exactly one parent")
    parent = commit.parents[0]
    before, after, ships = {}, {}, {}
    paths = changed_files(git, parent, commit.id)
    olds, news = git.blobs(parent, paths), git.blobs(commit.id, paths)
    for path in paths:
        if modules is not None and is_left_out(path):
            print(f"Left out {path}: an install does not have it.")
            continue
        old, new = olds[path], news[path]
        check_path(path, edited=old is not None and modules is None)
        is_module = modules is None or path in modules or b"\0" in (new or b"")
        if old is None and new is not None and is_module:
            ships[path] = new
        else:
            before[path], after[path] = old, new

    header = messages.without_listings(
        messages.without(commit.header, messages.APPLIED)
    )
    with ScratchRepository.holding(before, git.executables(parent, before)) as scratch:
        scratch.write(after, git.executables(commit.id, after))
        scratch.commit(messages.with_trailers(header, "Ships", *sorted(ships)))
        text = scratch.run(*FORMAT_PATCH, *([] if modules is None else ["-M"]))
        if len(text) > MAX_BYTES:
            raise OverlayError(f"its diff is over {MAX_BYTES >> 20} MiB")
        patch = parse_patch(name, decode(text))
        stored = messages.header_of(patch, scratch)
    if stored.message.split() != header.message.split():
        raise OverlayError("a line of its message reads as the start of a diff ('---')")
    if set(patch.ships) != set(ships):
        raise OverlayError("a new file has a comma or outer spaces in its name")
    return FullPatch(patch, stored, ships)
