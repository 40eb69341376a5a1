# SPDX-License-Identifier: Apache-2.0
"""Tell a hunk's own place from a twin, where a file has its old lines and its new.

A class often has a near copy. Once vLLM has taken a fix for one, the patch still fits
the other.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_overlay.core.applier import Changes, Read, apply_diffs, fits, is_under, locate
from vllm_overlay.core.diff import FileDiff, Hunk, undoing
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.text import decode, split_lines


@dataclass(frozen=True)
class _Doubt:
    # Both places, in words.
    places: str
    # Whether the file has the hunk already. None if nothing shows it.
    is_there: bool | None


def is_missing(diffs: Sequence[FileDiff], read: Read) -> bool:
    """Whether the diffs apply, and nothing shows that they would change a twin."""
    if not fits(diffs, read):
        return False
    return {each.is_there for each in _doubts(diffs, read)} - {None} != {True}


def require_own_place(diffs: Sequence[FileDiff], read: Read) -> None:
    """Of diffs that apply. Raises an `OverlayError` if that would be a guess."""
    doubts = list(_doubts(diffs, read))
    if {each.is_there for each in doubts} == {None} and fits(undoing(diffs), read):
        raise OverlayError(f"{doubts[0].places}, and nothing says which is meant")
    for doubt in doubts:
        if doubt.is_there:
            raise OverlayError(f"{doubt.places}, which is its own place")


def both_places(subject: str, old: int, new: int) -> str:
    return (
        f"{subject} fits at line {old + 1}, but the file already has its result at "
        f"line {new + 1}"
    )


def _doubts(diffs: Sequence[FileDiff], read: Read) -> Iterator[_Doubt]:
    changes: Changes = {}

    def current(path: str) -> bytes | None:
        return changes[path] if path in changes else read(path)

    for diff in diffs:
        if (data := current(diff.paths[0])) is not None:
            lines = split_lines(decode(data))
            for number, hunk in enumerate(diff.hunks, 1):
                if (old := locate(hunk, lines, hunk.old_start)) is None:
                    continue
                if (new := _result(hunk, lines, old)) is not None:
                    yield _Doubt(
                        both_places(f"hunk {number} of {diff.path}", old, new),
                        _is_there(diff, hunk, data, lines, old, new),
                    )
        changes |= apply_diffs([diff], current)


def _result(hunk: Hunk, lines: list[str], old: int) -> int | None:
    """Where the file has the hunk's new lines. Under its heading, the added suffice."""
    exact = locate(hunk.reverse(), lines, hunk.new_start)
    if exact is not None or is_under(hunk.heading, lines[:old]):
        return exact
    added = [text for tag, text in hunk.lines if tag == "+" and text.strip()]
    own = [
        number
        for number, line in enumerate(lines)
        if line in added and is_under(hunk.heading, lines[:number])
    ]
    return own[0] if added and {lines[each] for each in own} == set(added) else None


def _is_there(
    diff: FileDiff, hunk: Hunk, data: bytes, lines: list[str], old: int, new: int
) -> bool | None:
    """The strongest sign that speaks for only one of the two places."""
    blob = b"blob %d\0%s" % (len(data), data)
    hashes = [hashlib.new(name, blob).hexdigest() for name in ("sha1", "sha256")]
    signs = (
        [any(name and h.startswith(name) for h in hashes) for name in diff.blobs],
        [is_under(hunk.heading, lines[:start]) for start in (old, new)],
        [old + 1 == hunk.old_start, new + 1 in (hunk.new_start, hunk.old_start)],
    )
    return next((after for before, after in signs if before != after), None)
