# SPDX-License-Identifier: Apache-2.0
"""Parse unified diffs. Whatever is incomplete or unknown is an error."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from vllm_overlay.core.diff_header import FILE_HEADER, parse_header, starts_file
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.paths import Naming, in_repository
from vllm_overlay.core.text import split_lines

# Where the first file's diff starts, and so where a patch's message ends.
FIRST_DIFF = re.compile(rf"^({FILE_HEADER}|--- .*\n\+\+\+ )", re.MULTILINE)
_HUNK_HEADER = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@(.*)")
_NESTED = re.compile(r'^(---|\+\+\+) "?vllm/vllm/', re.MULTILINE)


@dataclass(frozen=True)
class Hunk:
    old_start: int
    new_start: int
    # Each line is its tag (" ", "-" or "+") and its text, with the line ending.
    lines: tuple[tuple[str, str], ...]
    # The line of the enclosing function or class, which git puts after the @@.
    heading: str = field(default="", compare=False)

    @property
    def old(self) -> list[str]:
        return [text for tag, text in self.lines if tag != "+"]

    @property
    def new(self) -> list[str]:
        return [text for tag, text in self.lines if tag != "-"]

    def reverse(self) -> "Hunk":
        opposite = {" ": " ", "+": "-", "-": "+"}
        lines = tuple((opposite[tag], text) for tag, text in self.lines)
        return Hunk(self.new_start, self.old_start, lines, self.heading)


@dataclass(frozen=True)
class FileDiff:
    path: str
    hunks: tuple[Hunk, ...]
    creates: bool = False
    deletes: bool = False
    # The file's path before a rename.
    source: str | None = None
    # Its new mode, or that of a deleted file. None keeps the old one.
    executable: bool | None = None
    # Such as "a link", for a change that cannot be applied.
    unsupported: str = ""
    # How git's hashes of the file before and after start, from the `index` line.
    blobs: tuple[str, str] = field(default=("", ""), compare=False)
    # Whether the diff names it without `vllm/`.
    is_relative: bool = field(default=False, compare=False)

    @property
    def paths(self) -> list[str]:
        return [self.source, self.path] if self.source else [self.path]

    @property
    def changed_lines(self) -> int:
        return sum(tag != " " for hunk in self.hunks for tag, _ in hunk.lines)

    def reverse(self) -> "FileDiff":
        flips = self.executable is not None and not (self.creates or self.deletes)
        return replace(
            self,
            path=self.source or self.path,
            hunks=tuple(hunk.reverse() for hunk in self.hunks),
            creates=self.deletes,
            deletes=self.creates,
            source=self.source and self.path,
            blobs=self.blobs[::-1],
            executable=not self.executable if flips else self.executable,
        )


def undoing(diffs: Sequence[FileDiff]) -> list[FileDiff]:
    return [diff.reverse() for diff in reversed(diffs)]


def parse_diff(text: str, naming: Naming | None = None) -> list[FileDiff]:
    """Parse every file's diff. As in `git apply`, there may be prose between them."""
    lines = deque(split_lines(text))
    naming = naming or partial(in_repository, nested=bool(_NESTED.search(text)))
    diffs: list[FileDiff] = []
    # Until some prose comes, a line like a hunk's shows that the hunk was miscounted.
    after_diff = False
    while lines:
        if starts_file(lines):
            diffs.append(_parse_file(lines, naming))
            after_diff = True
        elif (line := lines.popleft()).rstrip() not in ("", "--"):
            if line.startswith("@@ -") or (after_diff and line[0] in " +-"):
                last = diffs and f"hunk {len(diffs[-1].hunks)} of {diffs[-1].path}"
                raise OverlayError(
                    f"unexpected line {line[:60]!r} after {last or 'the message'}, "
                    "which is truncated or has wrong line counts"
                )
            after_diff = False
    return diffs


def _parse_file(lines: deque[str], naming: Naming) -> FileDiff:
    header = parse_header(lines, naming)
    old, new = header.old, header.new
    if not (path := new or old):
        raise OverlayError("a diff names no file")
    hunks: list[Hunk] = []
    while header.has_hunks and (not hunks or (lines and lines[0].startswith("@"))):
        hunks.append(_parse_hunk(lines, f"hunk {len(hunks) + 1} of {path}"))
    return FileDiff(
        path,
        tuple(hunks),
        creates=old is None,
        deletes=new is None,
        source=old if old != path else None,
        executable=header.executable,
        unsupported=header.unsupported,
        blobs=header.blobs,
    )


def _parse_hunk(lines: deque[str], where: str) -> Hunk:
    header = _HUNK_HEADER.match(lines.popleft() if lines else "")
    if header is None:
        raise OverlayError(f"{where} has a truncated or malformed header")
    old_left, new_left = int(header[2] or 1), int(header[4] or 1)
    body: list[tuple[str, str]] = []
    while old_left or new_left:
        if not lines:
            raise OverlayError(f"{where} is truncated")
        if not lines[0].endswith("\n"):
            raise OverlayError(
                f"{where} is truncated, or lacks the file's last newline"
            )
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
    return Hunk(int(header[1]), int(header[3]), tuple(body), header[5].strip())
