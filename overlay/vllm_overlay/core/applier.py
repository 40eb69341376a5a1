# SPDX-License-Identifier: Apache-2.0
"""Apply diffs strictly: exact context, offsets allowed, no fuzz.

A hunk lands where `git apply` would put it, so that the serve-time tree and a
patched checkout hold the same bytes.
"""

from collections.abc import Iterator
from contextlib import suppress

from vllm_overlay.core.diff import FileDiff, Hunk
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.text import decode, encode, split_lines


def apply_diff(diff: FileDiff, text: str | None) -> str | None:
    """Return a file's patched text. None stands for a file that does not exist."""
    if (text is None) != diff.creates:
        problem = "already exists" if diff.creates else "does not exist"
        raise OverlayError(f"{diff.path} {problem}")
    lines = split_lines(text or "")
    written = [False] * len(lines)
    for number, hunk in enumerate(diff.hunks, 1):
        start = _locate(hunk, lines, written)
        if start is None:
            raise OverlayError(
                f"hunk {number} of {diff.path} (line {hunk.old_start}) does not match"
            )
        span = slice(start, start + len(hunk.old))
        lines[span] = hunk.new
        written[span] = [True] * len(hunk.new)
    if diff.deletes and lines:
        raise OverlayError(f"{diff.path} holds more lines than the patch deletes")
    return None if diff.deletes else "".join(lines)


def apply_to_bytes(diff: FileDiff, data: bytes | None) -> bytes | None:
    after = apply_diff(diff, None if data is None else decode(data))
    return None if after is None else encode(after)


def _locate(hunk: Hunk, lines: list[str], written: list[bool]) -> int | None:
    """Find the nearest match that no earlier hunk wrote; the later one on a tie."""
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
    expected = hunk.new_start - 1
    return min(matches, key=lambda start: (abs(start - expected), -start), default=None)


def _occurrences(line: str, lines: list[str]) -> Iterator[int]:
    """Every `import vllm` searches long files, so the scan is left to `list.index`."""
    position = -1
    with suppress(ValueError):
        while True:
            position = lines.index(line, position + 1)
            yield position
