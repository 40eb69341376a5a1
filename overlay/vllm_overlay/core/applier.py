# SPDX-License-Identifier: Apache-2.0
"""Apply diffs strictly: exact context, offsets allowed, no fuzz.

A hunk lands where `git apply` would put it, so that the serve-time tree and a
patched checkout hold the same bytes.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from vllm_overlay.core.diff import FileDiff, Hunk
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.text import decode, encode, split_lines

# New contents by `vllm/...` path. None deletes the file.
Changes = dict[str, bytes | None]
Read = Callable[[str], bytes | None]
# Whether a file is executable, for those whose mode does not simply stay.
Modes = dict[str, bool]
# The lines that git heads a hunk with: by default, and with its Python driver.
_HEADINGS = (re.compile(r"[A-Za-z_$]"), re.compile(r"\s*(class|(async )?def) "))


def apply_diffs(
    diffs: Iterable[FileDiff], read: Read, headings: bool = False
) -> Changes:
    """Apply one diff after another, and return the files that they changed.

    With `headings`, a hunk must also land in the function or class that it names.
    """
    changes: Changes = {}

    def current(path: str) -> bytes | None:
        return changes[path] if path in changes else read(path)

    for diff in diffs:
        before = current(diff.source or diff.path)
        if diff.source:
            if before is None:
                raise OverlayError(f"{diff.source} does not exist")
            if current(diff.path) is not None:
                raise OverlayError(f"{diff.path} already exists")
            changes[diff.source] = None
        changes[diff.path] = apply_to_bytes(diff, before, headings)
    return changes


def fits(diffs: Iterable[FileDiff], read: Read) -> bool:
    try:
        apply_diffs(diffs, read)
    except OverlayError:
        return False
    return True


def modes_after(
    diffs: Iterable[FileDiff], is_executable: Callable[[str], bool]
) -> Modes:
    modes: Modes = {}
    for diff in diffs:
        if diff.executable is not None or diff.creates:
            modes[diff.path] = bool(diff.executable)
        elif diff.source:
            modes[diff.path] = modes.get(diff.source, is_executable(diff.source))
    return modes


def apply_diff(diff: FileDiff, text: str | None, headings: bool = False) -> str | None:
    """Return a file's patched text. None stands for a file that does not exist."""
    if diff.unsupported:
        raise OverlayError(f"{diff.path} is {diff.unsupported}, which is not supported")
    if (text is None) != diff.creates:
        problem = "already exists" if diff.creates else "does not exist"
        raise OverlayError(f"{diff.path} {problem}")
    lines = split_lines(text or "")
    written = [False] * len(lines)
    for number, hunk in enumerate(diff.hunks, 1):
        start = locate(hunk, lines, hunk.new_start, written)
        if start is None or (headings and not is_under(hunk.heading, lines[:start])):
            raise OverlayError(
                f"hunk {number} of {diff.path} (line {hunk.old_start}) does not match"
            )
        span = slice(start, start + len(hunk.old))
        lines[span] = hunk.new
        written[span] = [True] * len(hunk.new)
    if diff.deletes and lines:
        raise OverlayError(f"{diff.path} holds more lines than the patch deletes")
    return None if diff.deletes else "".join(lines)


def apply_to_bytes(
    diff: FileDiff, data: bytes | None, headings: bool = False
) -> bytes | None:
    after = apply_diff(diff, None if data is None else decode(data), headings)
    return None if after is None else encode(after)


def is_under(heading: str, above: list[str]) -> bool:
    nearest = (next(filter(kind.match, reversed(above)), "") for kind in _HEADINGS)
    return any(line.strip().startswith(heading) for line in nearest)


def locate(
    hunk: Hunk, lines: list[str], near: int, written: Sequence[bool] = ()
) -> int | None:
    """The match nearest this line that no earlier hunk wrote; the later on a tie."""
    old = hunk.old
    last = len(lines) - len(old)
    at_top = hunk.old_start <= 1
    at_bottom = hunk.lines[-1][0] != " "
    matches = (
        start
        for start in (_occurrences(old[0], lines) if old else range(last + 1))
        if lines[start : start + len(old)] == old
        and (start == 0 or not at_top)
        and (start == last or not at_bottom)
        and not any(written[start : start + len(old)])
    )
    expected = near - 1
    return min(matches, key=lambda start: (abs(start - expected), -start), default=None)


def _occurrences(line: str, lines: list[str]) -> Iterator[int]:
    """Every `import vllm` searches long files, so the scan is left to `list.index`."""
    position = -1
    with suppress(ValueError):
        while True:
            position = lines.index(line, position + 1)
            yield position
