# SPDX-License-Identifier: Apache-2.0
"""Parse the lines that name a file in a unified diff, git's or another program's."""

import re
from collections import deque
from dataclasses import dataclass

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.paths import Naming
from vllm_overlay.core.text import decode, encode

FILE_HEADER = "diff --git "
_FIELD = re.compile(
    r"(index|(?:old|new|new file|deleted file) mode|(?:rename|copy) (?:from|to)"
    r"|(?:dis)?similarity index) (.+)\n"
)
_QUOTED = r'"(?:[^"\\]|\\[0-3][0-7]{2}|\\[abtnvfr"\\])*"'
_NAME = re.compile(rf"({_QUOTED}|[^\t]*?)(\t.*| +\d{{4}}-\d\d-\d\d .*)?")
_EPOCH = re.compile(
    r"(1970-01-01|1969-12-31) (\d\d):(\d\d):00[.0]* ([-+])(\d\d):?(\d\d)"
)
# How the hash of an empty file starts, in SHA-1 and in SHA-256.
_EMPTY = re.compile(r"\b(e69de|473a0)")


@dataclass(frozen=True)
class FileHeader:
    # None stands for a file that does not exist.
    old: str | None
    new: str | None
    executable: bool | None = None
    unsupported: str = ""
    has_hunks: bool = True
    blobs: tuple[str, str] = ("", "")


def starts_file(lines: deque[str]) -> bool:
    if lines[0].startswith(FILE_HEADER):
        return True
    return len(lines) > 1 and lines[0][:4] == "--- " and lines[1][:4] == "+++ "


def parse_header(lines: deque[str], naming: Naming) -> FileHeader:
    if lines[0].startswith(FILE_HEADER):
        return _git_header(lines, naming)
    both = lines.popleft(), lines.popleft()
    old, new = (_name(line, naming) for line in both)
    if old and new:  # Of "a.py" and "a.py.new", the first is meant. Else the second.
        old = new = old if new.startswith(old) else new
    return FileHeader(
        None if _is_epoch(both[0]) else old, None if _is_epoch(both[1]) else new
    )


def _git_header(lines: deque[str], naming: Naming) -> FileHeader:
    first, fields = lines.popleft().strip(), {}
    while lines and (field := _FIELD.fullmatch(lines[0])):
        fields[field[1]] = field[2].strip()
        lines.popleft()
    binary = bool(lines) and lines[0].startswith(("GIT binary patch", "Binary files "))
    has_hunks = bool(lines) and lines[0][:4] == "--- " and starts_file(lines)
    named = [_name(lines.popleft(), naming) for _ in range(2 * has_hunks)]
    moved = [
        naming(f"a/{_unquoted(value)}")  # These have no prefix.
        for field, value in fields.items()
        if field.endswith((" from", " to"))
    ]
    old, new = moved if len(moved) == 2 else named or [_only_name(first, naming)] * 2
    if not moved and old and new and old != new:
        raise OverlayError(f"a diff names both {old} and {new}, and is not a rename")
    old = None if "new file mode" in fields else old
    new = None if "deleted file mode" in fields else new

    index = fields.get("index")
    modes = [value for field, value in fields.items() if field.endswith("mode")]
    mode = fields.get("new mode") if "old mode" in fields else next(iter(modes), None)
    is_whole = (old != new or mode) and (index is None or _EMPTY.search(index))
    is_half = len(moved) == 1 or ("old mode" in fields) != ("new mode" in fields)
    if is_half or not (has_hunks or binary or is_whole):
        raise OverlayError(f"truncated or malformed after {first[:200]!r}")
    kinds = {
        "a binary file": binary,
        "a copy": "copy from" in fields,
        "a link": any(each[:3] != "100" for each in modes + (index or "").split()[1:]),
    }
    unsupported = next((kind for kind, found in kinds.items() if found), "")
    executable = None if mode is None else mode[3:4] in ("1", "3", "5", "7")
    before, _, after = (index or "").partition(" ")[0].partition("..")
    return FileHeader(old, new, executable, unsupported, has_hunks, (before, after))


def _only_name(line: str, naming: Naming) -> str:
    """A `diff --git` line names its file twice, and the name may have spaces."""
    both = line.removeprefix(FILE_HEADER)
    for space in re.finditer(" ", both):
        halves = both[: space.start()], both[space.end() :]
        old, new = (naming(_unquoted(half)) for half in halves)
        if old == new:
            return old
    raise OverlayError(f"truncated or malformed at {line[:200]!r}")


def _name(line: str, naming: Naming) -> str | None:
    """The path on a `---` or `+++` line."""
    found = _NAME.fullmatch(line[4:].strip())
    assert found
    if found[1] == "/dev/null":
        return None
    return naming(_unquoted(found[1]))


def _is_epoch(line: str) -> bool:
    """That is the date which `diff -N` gives a missing file."""
    if not (found := _EPOCH.search(line)):
        return False
    day, hours, minutes, sign, zone_hours, zone_minutes = found.groups()
    local = (int(hours) - 24 * (day < "1970")) * 60 + int(minutes)
    return local == int(f"{sign}1") * (int(zone_hours) * 60 + int(zone_minutes))


def _unquoted(name: str) -> str:
    if not re.fullmatch(_QUOTED, name):
        return name
    return decode(encode(name[1:-1]).decode("unicode_escape").encode("latin-1"))
