# SPDX-License-Identifier: Apache-2.0
"""Run git, and read commits from it."""

import io
import os
import re
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.text import decode, encode

NAME, EMAIL = "vllm-overlay", "vllm-overlay@invalid"
# Set inside hooks and `git rebase --exec`, where they point at another repository.
_LOCATING = re.compile(
    r"GIT_(DIR|COMMON_DIR|WORK_TREE|INDEX_FILE|PREFIX|\w*OBJECT_DIRECTOR\w+|\w+SPECS)"
)


class GitError(OverlayError):
    """Git failed. The message is its own."""


@dataclass(frozen=True)
class Header:
    """What a commit and its patch have in common, besides the changes."""

    message: str
    name: str = NAME
    email: str = EMAIL
    # Seconds and zone, as git stores it. Empty for now.
    date: str = ""

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]

    def variables(self) -> dict[str, str]:
        return {
            "GIT_AUTHOR_NAME": self.name,
            "GIT_AUTHOR_EMAIL": self.email,
            "GIT_AUTHOR_DATE": self.date,
        }


@dataclass(frozen=True)
class Commit:
    id: str
    parents: tuple[str, ...]
    header: Header

    def __str__(self) -> str:
        return f'{self.id[:10]} ("{self.header.subject}")'


class Git:
    """Git in one directory, with the user's configuration."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not _LOCATING.fullmatch(name)
        } | {"LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0"}

    def run(self, *arguments: str | Path, stdin: bytes = b"", **env: str) -> bytes:
        try:
            done = subprocess.run(
                ["git", "-C", self.root, *arguments],
                input=stdin,
                env=self.environment | env,
                capture_output=True,
            )
        except FileNotFoundError:
            raise OverlayError("this needs git on PATH. Install it.") from None
        if done.returncode:
            said = decode(done.stderr or done.stdout).strip()
            raise GitError(f"git {arguments[0]} in {self.root}: {said}")
        return done.stdout

    def text(self, *arguments: str | Path, stdin: bytes = b"", **env: str) -> str:
        return decode(self.run(*arguments, stdin=stdin, **env)).rstrip("\n")

    def succeeds(self, *arguments: str | Path, stdin: bytes = b"") -> bool:
        try:
            self.run(*arguments, stdin=stdin)
        except GitError:
            return False
        return True

    def paths(self, command: str, *arguments: str) -> list[str]:
        return self.text(command, "-z", *arguments).split("\0")[:-1]

    def resolve(self, revision: str) -> str | None:
        try:
            return self.text("rev-parse", "--verify", "--quiet", revision)
        except GitError:
            return None

    def blob(self, revision: str, path: str) -> bytes | None:
        found = self.resolve(f"{revision}:{path}")
        return None if found is None else self.run("cat-file", "blob", found)

    def blobs(self, revision: str, paths: Collection[str]) -> dict[str, bytes | None]:
        """In two runs of git, however many there are."""
        entries = self._entries(revision, paths).items()
        ids = {path: id for path, (_, kind, id) in entries if kind == "blob"}
        wanted = encode("".join(f"{id}\n" for id in ids.values()))
        output = io.BytesIO(self.run("cat-file", "--batch", stdin=wanted))
        found = {}
        for path in ids:
            size = output.readline().split()[-1]
            if not size.isdigit():
                raise GitError(f"git in {self.root} cannot read {revision}:{path}")
            found[path] = output.read(int(size) + 1)[:-1]
        return {path: found.get(path) for path in paths}

    def modes(self, revision: str, paths: Collection[str]) -> dict[str, str]:
        return {path: each[0] for path, each in self._entries(revision, paths).items()}

    def executables(self, revision: str, paths: Collection[str]) -> set[str]:
        modes = self.modes(revision, paths)
        return {path for path, mode in modes.items() if mode == "100755"}

    def _entries(self, revision: str, paths: Collection[str]) -> dict[str, list[str]]:
        """The mode, the type and the id of each path that exists."""
        literal = (f":(literal){path}" for path in paths)
        lines = self.paths("ls-tree", revision, "--", *literal) if paths else []
        entries = (line.split("\t", 1) for line in lines)
        return {path: fields.split() for fields, path in entries}

    def changed(self, old: str, new: str) -> list[str]:
        return self.paths("diff-tree", "-r", "--name-only", "--no-renames", old, new)

    def commits(self, *selection: str) -> list[Commit]:
        """The commits that `git rev-list` selects, newest first."""
        lines = self.text("rev-list", "--topo-order", "--parents", *selection, "--")
        return [self._commit(*line.split()) for line in lines.splitlines()]

    def commit_tree(self, tree: str, parent: str | None, header: Header) -> str:
        known = self.succeeds(
            "-c", "user.useConfigOnly=1", "var", "GIT_COMMITTER_IDENT"
        )
        fallback = {"GIT_COMMITTER_NAME": NAME, "GIT_COMMITTER_EMAIL": EMAIL}
        # Unlike `git commit`, `commit-tree` does not read this setting.
        signs = self.text("config", "--type=bool", "--default=false", "commit.gpgSign")
        return self.text(
            "commit-tree",
            *(("--gpg-sign",) if signs == "true" else ()),
            *(("-p", parent) if parent else ()),
            tree,
            stdin=encode(header.message + "\n"),
            **header.variables() | ({} if known else fallback),
        )

    def _commit(self, commit: str, *parents: str) -> Commit:
        fields, _, message = self.text("cat-file", "commit", commit).partition("\n\n")
        name, email, date = re.findall(r"^author (.*?) ?<(.*)> (.*)$", fields, re.M)[0]
        return Commit(commit, parents, Header(message.strip(), name, email, date))
