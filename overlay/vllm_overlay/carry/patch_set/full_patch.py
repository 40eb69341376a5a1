# SPDX-License-Identifier: Apache-2.0
"""A patch together with the files that it ships, and its form as a commit."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from vllm_overlay.carry.repository import messages
from vllm_overlay.carry.repository.git import Commit, Git, GitError, Header
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.core.applier import apply_to_bytes
from vllm_overlay.core.diff import FILE_HEADER
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.patch import (
    SIGNATURE,
    Patch,
    check_path,
    load_patch,
    parse_patch,
)
from vllm_overlay.core.series import Series
from vllm_overlay.core.text import MAX_BYTES, decode, encode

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
_PLAIN_MODES = ("000000 100644", "000000 100755", "100644 000000")


class Misfit(OverlayError):
    """A patch does not fit the files that it was tried on."""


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
        return [diff.path for diff in self.patch.diffs]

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
        old = self.patch.unsigned
        changes = re.search(rf"^(---$|{FILE_HEADER}).*", old, re.MULTILINE | re.DOTALL)
        text = f"{heading}{changes[0] if changes else ''}-- \n{SIGNATURE}\n\n"
        return FullPatch(parse_patch(self.name, text), header, ships)

    def fits(self, scratch: ScratchRepository, *options: str) -> bool:
        """Whether the edits to upstream files would apply exactly."""
        diff = encode(self.patch.text)
        return not self.edits or scratch.succeeds(
            "apply", "--check", *options, stdin=diff
        )

    def edits_are_in(self, scratch: ScratchRepository) -> bool:
        return self.fits(scratch, "--reverse") and not self.fits(scratch)

    def apply(self, scratch: ScratchRepository) -> None:
        """Change the scratch repository's files, or raise Misfit and change none."""
        for path, data in self.ships.items():
            if scratch.read(path) not in (None, data):
                raise Misfit(f"{path} already exists, with other contents")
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
        expected: dict[str, bytes | None] = dict(self.ships)
        try:
            for diff in self.patch.diffs:
                expected[diff.path] = apply_to_bytes(diff, git.blob(parent, diff.path))
        except OverlayError:
            return False
        return set(git.changed(parent, commit.id)) <= set(expected) and all(
            git.blob(commit.id, path) == data for path, data in expected.items()
        )

    def _git_apply(self, scratch: ScratchRepository, *options: str) -> None:
        try:
            if self.edits:
                scratch.run("apply", *options, stdin=encode(self.patch.text))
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
            patch = load_patch(file)
            if lacking & set(patch.requires):
                lacking.add(name)
                continue
            ships = {path: series.shipped(name, path) for path in patch.ships}
            entries[name] = FullPatch(patch, messages.header_of(patch, scratch), ships)
    check_order(entries, series)
    return entries


def load_releases(series: Series) -> Releases:
    return {
        release: load_patches(series.for_version(release))
        for release in series.releases()
    }


def check_order(entries: dict[str, FullPatch], series: Series) -> None:
    earlier = set(series.upstreamed())
    for name, entry in entries.items():
        if missing := set(entry.patch.requires) - earlier:
            raise OverlayError(
                f"patch {name} requires {', '.join(sorted(missing))}, which is not a "
                "patch before it. Correct its Requires: trailer, or the order."
            )
        earlier.add(name)


def reuse(git: Git, commit: Commit, name: str, known: Iterable[FullPatch]) -> FullPatch:
    """The commit as a patch: one of the known ones, if that gives the same result.

    Hunks that merely landed on other lines are no edit, so releases share that file.
    """
    entry = patch_from_commit(git, commit, name)
    for candidate in known:
        if replace(candidate, ships=entry.ships).made(git, commit):
            return candidate.with_message(entry.header, entry.ships)
    return entry


def patch_from_commit(git: Git, commit: Commit, name: str) -> FullPatch:
    """New files become shipped files, and edits to others become the diff."""
    try:
        return _from_commit(git, commit, name)
    except GitError:
        raise
    except OverlayError as error:
        raise OverlayError(
            f"commit {commit} cannot be a patch: {error}. Amend the commit."
        ) from None


def _from_commit(git: Git, commit: Commit, name: str) -> FullPatch:
    if len(commit.parents) != 1:
        raise OverlayError("it must have exactly one parent")
    raw = git.paths("diff-tree", "-r", "--no-renames", commit.parents[0], commit.id)
    before, after, ships = {}, {}, {}
    for status, path in zip(raw[::2], raw[1::2], strict=True):
        old_mode, new_mode = status[1:].split()[:2]
        check_path(path, edited=old_mode != "000000")
        same_file = old_mode == new_mode and old_mode.startswith("100")
        if not same_file and f"{old_mode} {new_mode}" not in _PLAIN_MODES:
            raise OverlayError(f"{path} is a link, or changes its mode")
        old, new = git.blob(commit.parents[0], path), git.blob(commit.id, path)
        if old is None and new is not None:
            ships[path] = new
        else:
            before[path], after[path] = old, new

    header = messages.without_listings(
        messages.without(commit.header, messages.APPLIED)
    )
    with ScratchRepository.holding(before) as scratch:
        scratch.write(after)
        scratch.commit(messages.with_trailers(header, "Ships", *sorted(ships)))
        text = scratch.run(*FORMAT_PATCH)
        if len(text) > MAX_BYTES:
            raise OverlayError(f"its diff is over {MAX_BYTES >> 20} MiB")
        patch = parse_patch(name, decode(text))
        stored = messages.header_of(patch, scratch)
    if stored.message.split() != header.message.split():
        raise OverlayError("a line of its message reads as the start of a diff ('---')")
    if set(patch.ships) != set(ships):
        raise OverlayError("a new file has a comma or outer spaces in its name")
    return FullPatch(patch, stored, ships)
