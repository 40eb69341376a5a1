# SPDX-License-Identifier: Apache-2.0
"""Tell which supported vLLM release a source tree is on.

Its contents decide, since a fork, a shallow clone or a commit between two releases may
have no version, or a misleading one. The version that it names breaks a tie.
"""

import functools
from collections.abc import Sequence
from contextlib import suppress

from vllm_overlay.carry.patch_set.full_patch import FullPatch, Releases
from vllm_overlay.carry.repository.checkout import Directory, Repository
from vllm_overlay.carry.repository.git import Commit, GitError
from vllm_overlay.core.applier import Read, apply_diffs
from vllm_overlay.core.diff import FileDiff, undoing
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.install import Install


def release_of(source: Directory, releases: Releases) -> str:
    """The source may have some or all of the patches already."""
    return _best(source, source.read, releases)


def release_under(source: Repository, first: Commit | None, releases: Releases) -> str:
    """The release below the first patch's commit, whatever later ones have edited."""
    revision = first.parents[0] if first else source.head
    return _best(source, functools.partial(source.git.blob, revision), releases)


def _best(source: Directory, read: Read, releases: Releases) -> str:
    read, named = functools.cache(read), _named_version(source)
    return min(
        releases,
        key=lambda each: (_misfits(list(releases[each].values()), read), each != named),
    )


def _named_version(source: Directory) -> str:
    if isinstance(source, Repository):
        with suppress(GitError):
            tag = source.git.text("describe", "--tags", "--abbrev=0", "--match=v[0-9]*")
            return tag.removeprefix("v")
    return Install(source.root / "vllm").version().partition("+")[0]


def _misfits(entries: list[FullPatch], read: Read) -> int:
    """How many of the patches are neither there already nor would apply."""
    files: dict[str, bytes | None] = {}

    def applies(diffs: Sequence[FileDiff]) -> bool:
        try:
            edited = apply_diffs(diffs, lambda path: files.get(path, read(path)))
        except OverlayError:
            return False
        files.update(edited)
        return True

    for entry in reversed(entries):
        applies(undoing(entry.patch.diffs))
    return sum(not applies(entry.patch.diffs) for entry in entries)
