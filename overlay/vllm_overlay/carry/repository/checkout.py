# SPDX-License-Identifier: Apache-2.0
"""A user's vLLM source: a git checkout, or a plain directory."""

import os
import tempfile
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from vllm_overlay.carry.repository import messages
from vllm_overlay.carry.repository.git import Commit, Git, GitError, Header
from vllm_overlay.carry.repository.journal import Journal
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.carry.repository.transaction import all_or_nothing, write_files
from vllm_overlay.core.applier import Changes, Modes
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.install import is_shim
from vllm_overlay.core.output import announce, locked
from vllm_overlay.core.text import encode, is_executable, read_if_file

_UNFINISHED = {
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase or am",
}
# Longer than git takes to check the patches out.
_RESET_SECONDS = 60


@dataclass(frozen=True)
class Step:
    """One commit to make."""

    header: Header
    changes: Changes
    modes: Modes = field(default_factory=dict)


def open_checkout(path: Path) -> "Directory":
    root = path.resolve()
    is_repository = (root / ".git").exists()
    if is_repository:
        _recover(Git(root))
    else:
        Journal(root).recover()
    init = root / "vllm/__init__.py"
    if not init.is_file() or is_shim(init):
        raise OverlayError(
            f"{path} is not a vLLM source tree. Give the directory that holds "
            "vLLM's own vllm/__init__.py."
        )
    return Repository(root) if is_repository else Directory(root)


def _git_directory(git: Git) -> Path:
    return Path(git.text("rev-parse", "--absolute-git-dir"))


def _recover(git: Git) -> None:
    """After a killed `advance`: if HEAD has not moved, put the files back."""
    journal = Journal(_git_directory(git))
    if not journal.directory.exists():
        return
    with locked(journal.home):
        if journal.plan.exists():
            _remove_locks(git, journal.plan.stat().st_mtime)
        if journal.note() == git.resolve("HEAD"):
            announce(f"Undoing an interrupted change in {git.root}")
            journal.restore()
        journal.discard()


def _remove_locks(git: Git, since: float) -> None:
    """Remove those that the killed git held. A later one is another process's."""
    branch = git.text("rev-parse", "--symbolic-full-name", "HEAD")
    for name in ("index", "HEAD", "ORIG_HEAD", branch):
        lock = git.root / f"{git.text('rev-parse', '--git-path', name)}.lock"
        with suppress(FileNotFoundError):
            if 0 <= lock.stat().st_mtime - since < _RESET_SECONDS:
                lock.unlink()


class Directory:
    """An unpacked source tree. It has no history, so steps are simply written."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.git = Git(root)

    def read(self, path: str) -> bytes | None:
        return read_if_file(self.root / path)

    def read_all(self, paths: Collection[str]) -> dict[str, bytes | None]:
        return {path: self.read(path) for path in paths}

    def executables(self, paths: Collection[str]) -> set[str]:
        return {path for path in paths if is_executable(self.root / path)}

    def copy_of(
        self, paths: Collection[str]
    ) -> AbstractContextManager[ScratchRepository]:
        return ScratchRepository.holding(self.read_all(paths), self.executables(paths))

    def applied(self) -> dict[str, Commit]:
        return {}

    def has_history(self) -> bool:
        return False

    def require_clean(self, paths: Iterable[str] = ()) -> None:
        """Edits are safe, since patches go on top of them. Other things may not be."""
        if found := self._in_the_way(paths):
            raise OverlayError(f"{self.root / found[0]} is in the way. Move it away.")

    def _in_the_way(self, paths: Iterable[str]) -> list[str]:
        """The paths that hold something which is not one of the source's files."""
        present = [path for path in paths if os.path.lexists(self.root / path)]
        return [path for path, data in self.read_all(present).items() if data is None]

    def advance(self, steps: list[Step], start: str | None = None) -> None:
        modes = {path: mode for step in steps for path, mode in step.modes.items()}
        write_files(self.root, merged_changes(steps), modes)


class Repository(Directory):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.git.run("rev-parse", "--git-dir")
        head = self.git.resolve("HEAD")
        if head is None:
            raise OverlayError(f"{root} has no commit yet. Commit its files first.")
        self.head = head

    def read(self, path: str) -> bytes | None:
        return self.git.blob(self.head, path)

    def read_all(self, paths: Collection[str]) -> dict[str, bytes | None]:
        return self.git.blobs(self.head, paths)

    def executables(self, paths: Collection[str]) -> set[str]:
        return self.git.executables(self.head, paths)

    def applied(self) -> dict[str, Commit]:
        return messages.applied_commits(self.git)

    def has_history(self) -> bool:
        return self.git.text("rev-parse", "--is-shallow-repository") == "false"

    def uncommitted(self) -> list[str]:
        lines = self.git.paths("status", "--porcelain", "--no-renames", "-uno")
        return [line[3:] for line in lines]

    def require_clean(self, paths: Iterable[str] = ()) -> None:
        """Refuse if there are edits, or if an untracked file has one of these paths."""
        for marker, operation in _UNFINISHED.items():
            if self.git_path(marker).exists():
                raise OverlayError(
                    f"a git {operation} is under way in {self.root}. Finish it first."
                )
        if found := [*self.uncommitted(), *self._in_the_way(paths)]:
            more = f" and {len(found) - 3} more" if len(found) > 3 else ""
            raise OverlayError(
                f"{self.root} has uncommitted work: {', '.join(found[:3])}{more}. "
                "Commit or stash it first."
            )

    def advance(self, steps: list[Step], start: str | None = None) -> None:
        """Commit the steps on top of `start`, or of HEAD, and check the result out."""
        tip = start or self.head
        with tempfile.TemporaryDirectory(prefix="vllm-overlay-") as scratch:
            for step in steps:
                tip = self._commit(tip, step, index=f"{scratch}/index")

        def restore_head() -> None:
            if self.git.resolve("HEAD") == tip:
                self.git.run("update-ref", "HEAD", self.head, tip)

        if self.git.resolve("HEAD") != self.head:
            raise OverlayError(f"HEAD moved in {self.root} meanwhile. Try again.")
        blobs = self.git.blobs(tip, self.git.changed(self.head, tip))
        new = {self.root / path: data for path, data in blobs.items()}
        files, home = [*new, self.git_path("index")], _git_directory(self.git)
        try:
            with all_or_nothing(files, restore_head, home, new, note=self.head):
                self.git.run("update-index", "-q", "--refresh")
                self.git.run("reset", "--keep", tip, GIT_REFLOG_ACTION="vllm-overlay")
        except (GitError, OSError) as error:
            raise OverlayError(f"{error}\nNothing changed.") from None

    def _commit(self, parent: str, step: Step, index: str) -> str:
        """Make a commit without touching HEAD, the real index or any file."""
        lines, modes = [], self.git.modes(parent, step.changes)
        for path, data in step.changes.items():
            mode, blob = "0", "0" * len(parent)
            if data is not None:
                mode = modes.get(path, "100644")
                if path in step.modes and mode.startswith("100"):
                    mode = "100755" if step.modes[path] else "100644"
                blob = self.git.text("hash-object", "-w", "--stdin", stdin=data)
            lines.append(encode(f"{mode} {blob}\t{path}\0"))
        self.git.run("read-tree", parent, GIT_INDEX_FILE=index)
        update = ("update-index", "-z", "--index-info")
        self.git.run(*update, stdin=b"".join(lines), GIT_INDEX_FILE=index)
        tree = self.git.text("write-tree", GIT_INDEX_FILE=index)
        return self.git.commit_tree(tree, parent, step.header)

    def git_path(self, name: str) -> Path:
        return self.root / self.git.text("rev-parse", "--git-path", name)


def merged_changes(steps: list[Step]) -> Changes:
    return {path: data for step in steps for path, data in step.changes.items()}
