# SPDX-License-Identifier: Apache-2.0
"""A repository of our own, where changes are worked out before anything is touched."""

import os
import tempfile
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from vllm_overlay.carry.repository.git import EMAIL, NAME, Git, Header
from vllm_overlay.core.applier import Changes, Modes
from vllm_overlay.core.text import encode, is_executable, read_if_file

_CONFIG = f"""
[user]
name = {NAME}
email = {EMAIL}
[core]
autocrlf = false
compression = 0
quotePath = false
attributesFile = {os.devnull}
excludesFile = {os.devnull}
hooksPath = {os.devnull}
[gc]
auto = 0
[merge]
conflictStyle = diff3
directoryRenames = false
"""


class ScratchRepository(Git):
    """Git with none of the user's configuration, so that its output is stable."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.environment = {
            name: value
            for name, value in self.environment.items()
            if not name.startswith("GIT_") or name == "GIT_EXEC_PATH"
        } | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}

    @classmethod
    def create(cls, root: Path) -> "ScratchRepository":
        root.mkdir(parents=True, exist_ok=True)
        scratch = cls(root)
        scratch.run("init", "--quiet", "--template=", "--initial-branch=patches")
        with (root / ".git/config").open("a") as config:
            config.write(_CONFIG)
        return scratch

    @classmethod
    @contextmanager
    def holding(
        cls, files: Mapping[str, bytes | None], executables: Container[str] = ()
    ) -> Iterator["ScratchRepository"]:
        """A temporary repository whose one commit holds these files."""
        with tempfile.TemporaryDirectory(prefix="vllm-overlay-") as directory:
            scratch = cls.create(Path(directory))
            scratch.write(files, executables)
            scratch.commit(Header("Start"))
            yield scratch

    def read(self, path: str) -> bytes | None:
        return read_if_file(self.root / path)

    def write(
        self,
        changes: Mapping[str, bytes | None],
        executables: Container[str] | None = None,
    ) -> None:
        """Without `executables`, the files keep their modes."""
        for path, data in changes.items():
            file = self.root / path
            if data is None:
                file.unlink(missing_ok=True)
            else:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
                if executables is not None:
                    file.chmod(0o755 if path in executables else 0o644)

    def commit(self, header: Header) -> str:
        """Commit everything in the directory."""
        self.run("add", "--all", "--force")
        self.run(
            "commit",
            "--quiet",
            "--allow-empty",
            "--cleanup=whitespace",
            "--file=-",
            stdin=encode(header.message),
            **header.variables(),
        )
        return self.text("rev-parse", "HEAD")

    def copy_change(
        self, git: Git, old: str, new: str, paths: Collection[str], header: Header
    ) -> str:
        """A commit here that does to these paths what `git` does from old to new.

        HEAD and the files stay as they are.
        """
        current = self.text("rev-parse", "HEAD")
        for revision in (old, new):
            self.write(git.blobs(revision, paths), git.executables(revision, paths))
            copy = self.commit(header)
        self.reset(current)
        return copy

    def reset(self, revision: str = "HEAD") -> None:
        self.run("reset", "--quiet", "--hard", revision)
        self.run("clean", "-dxfq")

    def unmerged(self) -> list[str]:
        return self.paths("diff", "--name-only", "--diff-filter=U")

    def last_changes(self) -> Changes:
        return {path: self.read(path) for path in self.changed("HEAD^", "HEAD")}

    def last_modes(self) -> Modes:
        paths = self.changed("HEAD^", "HEAD")
        return {path: is_executable(self.root / path) for path in paths}
