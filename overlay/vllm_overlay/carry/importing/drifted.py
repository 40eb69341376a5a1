# SPDX-License-Identifier: Apache-2.0
"""Merge a bare diff into files that have changed since it was made.

A diff holds only an excerpt of its base. As in a three-way merge, a run of changed
lines merges if the file still has those lines and the one on either side of them.
"""

import re
from contextlib import suppress

from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.core.applier import Changes, apply_diffs, fits, is_under, modes_after
from vllm_overlay.core.diff import FileDiff, Hunk, undoing
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.evidence import both_places, is_missing, require_own_place
from vllm_overlay.core.text import decode, encode, is_executable, split_lines


def merge_diffs(diffs: list[FileDiff], scratch: ScratchRepository) -> list[str]:
    """Change the repository's files, and return the conflicts."""
    if not is_missing(diffs, scratch.read):
        with suppress(OverlayError):
            apply_diffs(undoing(diffs), scratch.read, headings=True)
            return []  # It is all there already.
    if fits(diffs, scratch.read):
        require_own_place(diffs, scratch.read)
    for diff in diffs:
        if fits([diff], scratch.read):
            if not is_missing([diff], scratch.read):
                require_own_place([diff], scratch.read)
            changes = apply_diffs([diff], scratch.read)
        elif not (changes := _merge(diff, scratch)):
            return [diff.path]
        modes = modes_after([diff], lambda path: is_executable(scratch.root / path))
        scratch.write(changes)
        if diff.path in modes and not diff.deletes:
            (scratch.root / diff.path).chmod(0o755 if modes[diff.path] else 0o644)
    return []


def _merge(diff: FileDiff, scratch: ScratchRepository) -> Changes:
    data = scratch.read(diff.paths[0])
    is_blocked = diff.source and scratch.read(diff.path) is not None
    if data is None or diff.creates or diff.deletes or is_blocked:
        return {}
    lines, edits = split_lines(decode(data)), []
    for hunk in diff.hunks:
        for run in re.finditer("[-+]+", "".join(tag for tag, _ in hunk.lines)):
            if (edit := _locate(hunk, run.start(), run.end(), lines)) is None:
                return {}
            _require_own_place(diff.path, hunk, run, lines, edit[0].start)
            edits.append(edit)
    end = len(lines) + 1
    for span, new in reversed(edits):
        if span.stop >= end:  # Out of order, so one of them found a similar block.
            return {}
        lines[span], end = new, span.start
    return dict.fromkeys(diff.paths) | {diff.path: encode("".join(lines))}


def _require_own_place(
    path: str, hunk: Hunk, run: re.Match[str], lines: list[str], old: int
) -> None:
    """Where the file also has the run's result, only the heading can tell."""
    if result := _locate(hunk.reverse(), *run.span(), lines):
        new = result[0].start
        if is_under(hunk.heading, lines[:new]) >= is_under(hunk.heading, lines[:old]):
            raise OverlayError(both_places(f"a change to {path}", old, new))


def _locate(
    hunk: Hunk, first: int, last: int, lines: list[str]
) -> tuple[slice, list[str]] | None:
    """Where the run goes: the one place at which most of the hunk still matches."""
    before, run, after = (
        Hunk(0, 0, part)
        for part in (hunk.lines[:first], hunk.lines[first:last], hunk.lines[last:])
    )
    above, old, below = before.old, run.old, after.old
    scores = {}
    for start in range(len(lines) - len(old) + 1):
        stop = start + len(old)
        if (
            lines[start:stop] == old
            and lines[max(0, start - 1) : start] == above[-1:]
            and lines[stop : stop + 1] == below[:1]
        ):
            nearby = lines[max(0, start - 2 * len(above)) : stop + 2 * len(below)]
            scores[start] = sum(line in nearby for line in (*above, *below))
    best = max(scores.values(), default=0)
    places = [start for start, score in scores.items() if score == best]
    if len(places) != 1 or 2 * best < len(above) + len(below):
        return None
    return slice(places[0], places[0] + len(old)), run.new
