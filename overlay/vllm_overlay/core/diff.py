# SPDX-License-Identifier: Apache-2.0
"""Parse git's unified diffs. Whatever is incomplete or unknown is an error."""

import re
from collections import deque
from dataclasses import dataclass

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.text import split_lines

FILE_HEADER = "diff --git "
_HUNK_HEADER = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_PLAIN_FILE_HEADER = re.compile(r"index |(new|deleted) file mode 100644\s*$")


@dataclass(frozen=True)
class Hunk:
    old_start: int
    new_start: int
    # Each line is its tag (" ", "-" or "+") and its text, with the line ending.
    lines: tuple[tuple[str, str], ...]

    @property
    def old(self) -> list[str]:
        return [text for tag, text in self.lines if tag != "+"]

    @property
    def new(self) -> list[str]:
        return [text for tag, text in self.lines if tag != "-"]

    def reverse(self) -> "Hunk":
        opposite = {" ": " ", "+": "-", "-": "+"}
        lines = tuple((opposite[tag], text) for tag, text in self.lines)
        return Hunk(self.new_start, self.old_start, lines)


@dataclass(frozen=True)
class FileDiff:
    path: str
    hunks: tuple[Hunk, ...]
    creates: bool = False
    deletes: bool = False

    @property
    def changed_lines(self) -> int:
        return sum(tag != " " for hunk in self.hunks for tag, _ in hunk.lines)

    def reverse(self) -> "FileDiff":
        hunks = tuple(hunk.reverse() for hunk in self.hunks)
        return FileDiff(self.path, hunks, creates=self.deletes, deletes=self.creates)


def parse_diff(text: str) -> list[FileDiff]:
    """Parse text that starts at a `diff --git` line and may end in a signature."""
    lines = deque(split_lines(text))
    diffs: list[FileDiff] = []
    while lines and lines[0].rstrip() != "--":
        line = lines.popleft()
        if line.startswith(FILE_HEADER):
            diffs.append(_parse_file(line, lines))
        elif line.strip():
            raise OverlayError(
                f"unexpected line {line[:60]!r} after hunk {len(diffs[-1].hunks)} of "
                f"{diffs[-1].path}, which is truncated or has wrong line counts"
            )
    if any(line.startswith((FILE_HEADER, "@@ -")) for line in lines):
        raise OverlayError("more changes follow the signature line '-- '")
    return diffs


def _parse_file(header: str, lines: deque[str]) -> FileDiff:
    while lines and _PLAIN_FILE_HEADER.match(lines[0]):
        lines.popleft()
    if len(lines) < 3:
        raise OverlayError(f"truncated after {header.strip()!r}")
    old = _parse_path(lines.popleft(), "--- ", "a/")
    new = _parse_path(lines.popleft(), "+++ ", "b/")
    path = old or new
    if path is None or (old and new and old != new):
        raise OverlayError(f"renames are not supported: {old} to {new}")
    hunks: list[Hunk] = []
    while lines and (not hunks or lines[0].startswith("@")):
        hunks.append(_parse_hunk(lines, f"hunk {len(hunks) + 1} of {path}"))
    return FileDiff(path, tuple(hunks), creates=old is None, deletes=new is None)


def _parse_path(line: str, marker: str, prefix: str) -> str | None:
    path = line.removeprefix(marker).strip()
    if line.startswith(marker) and path == "/dev/null":
        return None
    if not line.startswith(marker) or not path.startswith(prefix):
        raise OverlayError(
            f"expected '{marker}{prefix}PATH' but found {line.strip()[:80]!r}; "
            "renames, mode changes, links and binary files are not supported"
        )
    return path.removeprefix(prefix)


def _parse_hunk(lines: deque[str], where: str) -> Hunk:
    header = _HUNK_HEADER.match(lines.popleft())
    if header is None:
        raise OverlayError(f"{where} has a truncated or malformed header")
    old_left, new_left = int(header[2] or 1), int(header[4] or 1)
    body: list[tuple[str, str]] = []
    while old_left or new_left:
        if not lines or not lines[0].endswith("\n"):
            raise OverlayError(f"{where} is truncated")
        line = lines.popleft()
        # An editor that trims trailing spaces empties blank context lines.
        tag, text = (" ", line) if line == "\n" else (line[0], line[1:])
        old_left -= tag != "+"
        new_left -= tag != "-"
        if tag not in " +-" or old_left < 0 or new_left < 0:
            raise OverlayError(f"{where} is truncated, or its line counts are wrong")
        if lines and lines[0].startswith("\\"):  # "\ No newline at end of file"
            lines.popleft()
            text = text.removesuffix("\n")
        body.append((tag, text))
    if all(tag == " " for tag, _ in body):
        raise OverlayError(f"{where} changes nothing")
    return Hunk(int(header[1]), int(header[3]), tuple(body))
