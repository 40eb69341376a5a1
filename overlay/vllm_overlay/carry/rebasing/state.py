# SPDX-License-Identifier: Apache-2.0
"""A rebase in progress: its checkout, how far it has got, and edits made by hand."""

import fcntl
import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from vllm_overlay.carry.patch_set.full_patch import FullPatch
from vllm_overlay.carry.rebasing import cherry_pick, sources
from vllm_overlay.carry.rebasing.report import State
from vllm_overlay.carry.repository import messages
from vllm_overlay.carry.repository.git import GitError, Header
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.fitting import Misfit
from vllm_overlay.core.output import announce, write_atomically
from vllm_overlay.core.series import Series
from vllm_overlay.core.settings import Settings
from vllm_overlay.core.text import encode

_MARKER = re.compile(rb"^(<{7}|>{7}) ", re.MULTILINE)


@dataclass
class Progress:
    target: str
    version: str | None
    # A hash of the patch set that the rebase started from.
    series: str
    # The patches that are on the branch, or that need not be.
    settled: dict[str, State] = field(default_factory=dict)
    # The patch whose conflict is in the files.
    stopped_at: str | None = None
    # The commit that it goes on top of.
    stopped_on: str = ""
    # A hash of the checkout as we left it, and whether it was ever found changed.
    left: str = ""
    edited: bool = False
    # The supported release whose patches are being moved. Empty means the newest.
    base: str = ""
    # How many patch sets are for the target already, and stay as they are.
    fixed: int = 0
    # While patches are being tried, the commit to go back to if that is cut short.
    trying_from: str = ""
    # Whether --write has begun to save the result.
    writing: bool = False


class RebaseState:
    def __init__(self, series: Series, private: Sequence[Path] = ()) -> None:
        """Each combination of patch sets has a rebase of its own."""
        sets = "\0".join(map(str, (series.overlay, *private)))
        key = hashlib.sha256(encode(sets)).hexdigest()[:12]
        self.root = Settings.from_environment().cache / "rebase" / key
        self.scratch = ScratchRepository(self.root)
        self._file = self.root / ".git/overlay-rebase.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.root.parent.mkdir(parents=True, exist_ok=True)
        with self.root.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def load(self) -> Progress | None:
        if not self._file.exists():
            return None
        progress = Progress(**json.loads(self._file.read_bytes()))
        if progress.trying_from:
            self._go_back(progress)
        progress.edited |= progress.left != self._fingerprint()
        return progress

    def save(self, progress: Progress) -> None:
        progress.left = self._fingerprint()
        write_atomically(self._file, json.dumps(asdict(progress)).encode())

    @contextmanager
    def trying(self, progress: Progress) -> Iterator[None]:
        progress.trying_from = self.scratch.text("rev-parse", "HEAD")
        self.save(progress)
        try:
            yield
        finally:
            progress.trying_from = ""
            self.save(progress)

    def _go_back(self, progress: Progress) -> None:
        """Undo a trial that was killed. What it left stays in the reflog."""
        for lock in (self.root / ".git").rglob("*.lock"):
            lock.unlink()
        self.scratch.commit(Header("Left by an interrupted rebase"))
        self.scratch.reset(progress.trying_from)
        progress.trying_from = ""
        self.save(progress)

    def remove(self) -> None:
        self._file.unlink(missing_ok=True)
        shutil.rmtree(self.root, ignore_errors=True)

    def start(
        self,
        base: sources.Source,
        target: sources.Source,
        entries: dict[str, FullPatch],
        below: tuple[dict[str, FullPatch], dict[str, FullPatch]] = ({}, {}),
    ) -> None:
        """Commit the patches on the base, then check the target out.

        `below` has the patches that count as part of the base, and of the target.
        """
        announce(f"Importing {base.label} and {target.label}")
        self.remove()
        scratch = ScratchRepository.create(self.root)
        refs = (cherry_pick.BASE, cherry_pick.TARGET)
        for ref, source, fixed in zip(refs, (base, target), below, strict=True):
            commit = sources.import_source(scratch, source)
            if fixed:
                scratch.reset(commit)
                for entry in fixed.values():
                    _apply(entry, scratch, source)
                commit = scratch.commit(Header("The patches that need no rebase"))
            scratch.run("update-ref", ref, commit)
        scratch.reset(cherry_pick.BASE)
        for name, entry in entries.items():
            _apply(entry, scratch, base)
            commit = scratch.commit(entry.commit_header)
            scratch.run("update-ref", cherry_pick.original(name), commit)
        scratch.reset(cherry_pick.TARGET)

    def take_edits(self, progress: Progress, entries: dict[str, FullPatch]) -> None:
        """Turn what was done by hand into the patches' commits."""
        scratch = self.scratch
        if files := scratch.unmerged():
            raise OverlayError(
                f"{', '.join(files)} in {self.root} is still unmerged. Resolve it, "
                "then `git add` it."
            )
        ours = scratch.paths("diff", "--name-only", "--no-renames", cherry_pick.TARGET)
        for path in ours:
            if _MARKER.search(scratch.read(path) or b""):
                raise OverlayError(
                    f"{self.root / path} still has conflict markers. Resolve them."
                )
        if strays := scratch.paths("ls-files", "--others"):
            raise OverlayError(
                f"{', '.join(strays[:3])} in {self.root} is untracked. `git add` it, "
                "or remove it."
            )
        if name := progress.stopped_at:
            self._finish_stopped(entries[name], progress)
        self._fix_up()
        self.save(progress)

    def _finish_stopped(self, entry: FullPatch, progress: Progress) -> None:
        scratch = self.scratch
        merging = (self.root / ".git/MERGE_MSG").exists()
        # Commits that were made meanwhile are the resolution, whatever they say.
        if scratch.succeeds("merge-base", "--is-ancestor", progress.stopped_on, "HEAD"):
            scratch.run("reset", "--quiet", "--soft", progress.stopped_on)
        committed = entry.name in messages.applied_commits(scratch)
        if committed or cherry_pick.finish_pick(scratch, entry):
            progress.settled[entry.name] = "merged"
        # Resolved to upstream's side throughout. After a mere reset, the conflict
        # is offered again instead.
        elif merging:
            progress.settled[entry.name] = "upstream"
        progress.stopped_at = None

    def _fix_up(self) -> None:
        """Fold each edited file into the last patch that changes it."""
        scratch, branch = self.scratch, f"{cherry_pick.TARGET}..HEAD"
        for path in scratch.paths("diff", "--name-only", "--no-renames", "HEAD"):
            owner = scratch.text("rev-list", "-1", branch, "--", path)
            if not owner:
                raise OverlayError(
                    f"no patch changes {path} yet. In {self.root}, give it to one with "
                    "`git commit --fixup COMMIT`."
                )
            scratch.run("commit", "--quiet", f"--fixup={owner}", "--", path)
        try:
            squash = ("rebase", "--quiet", "-i", "--autosquash", cherry_pick.TARGET)
            scratch.run(*squash, GIT_SEQUENCE_EDITOR="true", GIT_EDITOR="true")
        except GitError:
            scratch.succeeds("rebase", "--abort")
            raise OverlayError(
                f"a fixup commit conflicts. In {self.root}, run `git rebase -i "
                f"--autosquash {cherry_pick.TARGET}`, then continue."
            ) from None

    def _fingerprint(self) -> str:
        views = (("rev-parse", "HEAD"), ("status", "--porcelain"), ("diff", "HEAD"))
        return hashlib.sha256(b"".join(self.scratch.run(*v) for v in views)).hexdigest()


def _apply(entry: FullPatch, scratch: ScratchRepository, base: sources.Source) -> None:
    try:
        if entry.ships or not entry.edits_are_in(scratch):
            entry.apply(scratch)
    except Misfit as error:
        raise OverlayError(
            f"patch {entry.name} does not apply to its own base, {base.label}: "
            f"{error}. Write the release that it fits into the file base-version "
            "beside it, or give --base."
        ) from None
