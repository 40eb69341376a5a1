# SPDX-License-Identifier: Apache-2.0
"""Keep the files that a command replaces, so that they can be put back.

Each is kept as a hard link and put back by a rename, which works on a full disk. If
the command is killed, the next one finds the journal and does that.
"""

import glob
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from vllm_overlay.core.output import announce, locked, write_atomically
from vllm_overlay.core.series import JOURNAL
from vllm_overlay.core.text import read_if_file


class Journal:
    def __init__(self, home: Path, links: bool = True) -> None:
        """Without `links` it keeps copies, which survive a write into the file."""
        self.home, self._keep = home.resolve(), os.link if links else shutil.copy2
        self.directory = self.home / JOURNAL
        # No file changes before this one exists, and its removal ends the change.
        self.plan = self.directory / "plan.json"

    def begin(
        self, files: Iterable[Path], contents: Mapping[Path, bytes | None], note: str
    ) -> None:
        """`contents` has what the files will hold, where that is known."""
        self.directory.mkdir()
        entries, absent = [], set()
        for number, named in enumerate(files):
            file, backup = named.resolve(), self.directory / str(number)
            absent |= {parent for parent in file.parents if not parent.exists()}
            if file.is_file():
                try:
                    self._keep(file, backup)
                except OSError:  # Another file system, or one without links.
                    shutil.copy2(file, backup)
            expected = _hash(contents[named]) if named in contents else None
            entries.append((self._relative(file), file.is_file(), expected))
        directories = [self._relative(each) for each in sorted(absent, reverse=True)]
        plan = {"note": note, "files": entries, "directories": directories}
        write_atomically(self.plan, json.dumps(plan).encode())

    def note(self) -> str | None:
        return (
            json.loads(self.plan.read_bytes())["note"] if self.plan.exists() else None
        )

    def restore(self, keep_edits: bool = True) -> None:
        """Put every file back. It is safe to repeat this after another interruption.

        With `keep_edits`, one that is neither the old nor the new is moved aside.
        """
        if self.plan.exists():
            plan = json.loads(self.plan.read_bytes())
            for number, (path, existed, expected) in enumerate(plan["files"]):
                backup = self.directory / str(number)
                if backup.exists() or not existed:
                    file = (self.home / path).resolve()
                    _put_back(file, backup, expected if keep_edits else None)
            for path in plan["directories"]:
                with suppress(OSError):
                    (self.home / path).rmdir()
        self.discard()

    def discard(self) -> None:
        self.plan.unlink(missing_ok=True)
        shutil.rmtree(self.directory, ignore_errors=True)

    def recover(self) -> None:
        """Undo what a killed command has left half done here."""
        if self.directory.exists():
            with locked(self.home):
                if self.plan.exists():
                    announce(f"Undoing an interrupted change in {self.home}")
                self.restore()

    def _relative(self, path: Path) -> str:
        return os.path.relpath(path, self.home)


def _put_back(file: Path, backup: Path, expected: str | None) -> None:
    for partial in file.parent.glob(f".{glob.escape(file.name)}.*.partial"):
        partial.unlink()
    current = read_if_file(file)
    is_new = expected in (None, _hash(current))
    if current and not is_new and current != read_if_file(backup):
        kept = file.rename(file.with_name(f"{file.name}.edited"))
        announce(f"{file} was edited meanwhile. Keeping that as {kept.name}")
    if backup.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(backup, file)
    elif file.is_file():
        file.unlink()


def _hash(data: bytes | None) -> str:
    return hashlib.sha256(data or b"").hexdigest()
