# SPDX-License-Identifier: Apache-2.0
"""Remember which version of each patch a checkout was last in step with.

`export` overwrites a patch only if that is still the version in the patch set.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from vllm_overlay.carry.patch_set.full_patch import FullPatch
from vllm_overlay.carry.repository import messages
from vllm_overlay.carry.repository.checkout import Repository
from vllm_overlay.core.output import write_atomically


class Synced:
    def __init__(self, checkout: Repository) -> None:
        self._git, self._file = checkout.git, checkout.git_path("vllm-overlay.json")
        saved = json.loads(self._file.read_bytes()) if self._file.exists() else {}
        # By name, the hash of each version that they have shared, the latest last.
        self._versions: dict[str, list[str]] = saved.get("versions", {})
        self._order: list[str] = saved.get("order", [])

    def record(
        self, entries: dict[str, FullPatch], names: Iterable[str], order: bool
    ) -> None:
        for name in names:
            version = _hash(entries.get(name))
            earlier = [each for each in self._versions.get(name, []) if each != version]
            self._versions[name] = [*earlier, version]
        if order:
            self._order = list(entries)
        saved = {"versions": self._versions, "order": self._order}
        # Without the record, `export` looks in the reflog.
        with suppress(OSError):
            write_atomically(self._file, json.dumps(saved).encode())

    def has_moved_on(self, name: str, entry: FullPatch | None) -> bool:
        """Whether the patch set's version is newer work. None is a patch it lacks."""
        versions, version = self._versions.get(name, []), _hash(entry)
        if entry is None:
            return versions[-1:] not in ([], [version])
        if version in versions:
            return version != versions[-1]  # An earlier one is a revert.
        return not self._was_committed(entry)

    def was_reordered(self, old: Iterable[str], new: Iterable[str]) -> bool:
        orders = [list(old), list(new), self._order]
        common = set.intersection(*map(set, orders))
        here, *others = ([n for n in order if n in common] for order in orders)
        return here not in others

    def _was_committed(self, entry: FullPatch) -> bool:
        """For a checkout that is a clone, or was given this version by hand."""
        trailer = f"{messages.APPLIED}: {entry.name}"
        for commit in self._git.commits(
            "--fixed-strings", f"--grep={trailer}", "--reflog", "HEAD"
        ):
            # Its modules may have been amended since. `export` checks them one by one.
            found = self._git.blobs(commit.id, entry.ships)
            ships = {path: data or b"" for path, data in found.items()}
            if commit.header.message == entry.commit_header.message and replace(
                entry, ships=ships
            ).made(self._git, commit):
                return True
        return False


def _hash(entry: FullPatch | None) -> str:
    if entry is None:
        return ""
    edits = [
        (diff.paths, diff.executable, [hunk.lines for hunk in diff.hunks])
        for diff in entry.patch.diffs
    ]
    parts = (entry.header.message.split(), edits, sorted(entry.ships.items()))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
