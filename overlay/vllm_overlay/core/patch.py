# SPDX-License-Identifier: Apache-2.0
"""One patch: `git format-patch` output whose trailers say what it needs."""

import re
from dataclasses import dataclass
from pathlib import Path

from vllm_overlay.core.diff import FILE_HEADER, FileDiff, parse_diff
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.text import read_text

SHIM = "vllm/__init__.py"
SIGNATURE = "vllm-overlay"
SINCE = re.compile(r"^[ \t]*Since:[ \t]*v?(\d[\w.]*)[ \t\r]*\n", re.MULTILINE)
_ENDING = re.compile(rf"^-- ?\n{SIGNATURE}\s*\Z", re.MULTILINE)
_PLAIN_DIFF = re.compile(r"^--- .*\n\+\+\+ (\S+).*\n@@ -\d", re.MULTILINE)
_DIFFSTAT = re.compile(
    r"^ \d+ files? changed(?:, (\d+) insertions?\(\+\))?(?:, (\d+) deletions?\(-\))?",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Patch:
    name: str
    text: str
    diffs: tuple[FileDiff, ...]
    # Paths below overlay/, from the `Ships:` trailers.
    ships: tuple[str, ...]
    # Patch names, from the `Requires:` trailers.
    requires: tuple[str, ...]

    @property
    def unsigned(self) -> str:
        """The text without its signature, which may be git's version or our own."""
        return re.sub(r"^-- ?\n[^-+ \n].*\s*\Z", "", self.text, flags=re.MULTILINE)

    @property
    def diff_text(self) -> str:
        first = re.search(rf"^{FILE_HEADER}", self.text, re.MULTILINE)
        return self.unsigned[first.start() :] if first else ""


def patch_name(file_name: str) -> str:
    return re.sub(r"^\d+-", "", file_name).removesuffix(".patch")


def trailers(message: str, key: str) -> tuple[str, ...]:
    """Return the comma-separated values of every `key:` line in a commit message."""
    lines = re.findall(rf"^[ \t]*{key}:(.*)$", message, re.MULTILINE | re.IGNORECASE)
    values = (value.strip() for line in lines for value in line.split(","))
    return tuple(value for value in values if value)


def first_release(text: str) -> str | None:
    """The oldest vLLM release that a patch is for, from its `Since:` trailer."""
    found = SINCE.search(_message(text))
    return found[1] if found else None


def check_path(path: str, edited: bool = False) -> None:
    """New files go in the package. An edit may also be to its build."""
    top, *rest = path.split("/")
    allowed = top == "vllm" or (edited and top == "cmake")
    if not allowed or not rest or {"", ".", ".."} & set(rest) or "\0" in path:
        raise OverlayError(f"the path {path!r} is outside the vllm package")


def load_patch(path: Path) -> Patch:
    text = read_text(path)
    try:
        return parse_patch(patch_name(path.name), text)
    except OverlayError as error:
        raise OverlayError(
            f"{path}: {error}. Restore the patch from version control, or export it "
            "again."
        ) from None


def parse_patch(name: str, text: str) -> Patch:
    text = _as_git_wrote_it(text)
    message = _message(text)
    ships = trailers(message, "Ships")
    # A patch may only ship files. Its signature then shows that it is whole.
    signed = _ENDING.search(text) and "\n---\n" not in text
    signed = signed and not _PLAIN_DIFF.search(text)
    diffs = [] if message == text and ships and signed else _whole_diffs(text, message)
    for path in ships:
        check_path(path)
    for diff in diffs:
        check_path(diff.path, edited=True)
    if SHIM in ships:
        raise OverlayError(f"{SHIM} is the shim, which no patch may ship")
    return Patch(name, text, tuple(diffs), ships, trailers(message, "Requires"))


def parse_diffs(text: str) -> list[FileDiff]:
    """The diffs of a patch file, which must have some and be whole."""
    text = _as_git_wrote_it(text)
    return _whole_diffs(text, _message(text))


def _whole_diffs(text: str, message: str) -> list[FileDiff]:
    diffs = parse_diff(text[len(message) :])
    if plain := _PLAIN_DIFF.search(message):
        raise OverlayError(
            f"its changes to {plain[1]} have no '{FILE_HEADER.strip()}' line, as "
            "`git diff` would write, and would be taken for its message"
        )
    if not diffs:
        raise OverlayError("it holds no diff, so it is truncated or not a git patch")
    # A patch that was cut between two hunks is still a well-formed diff.
    if stat := _DIFFSTAT.search(message):
        promised = int(stat[1] or 0) + int(stat[2] or 0)
        found = sum(diff.changed_lines for diff in diffs)
        if found < promised:
            raise OverlayError(
                f"truncated after hunk {len(diffs[-1].hunks)} of {diffs[-1].path}: "
                f"its summary counts {promised} changed lines and {found} are there"
            )
    return diffs


def _as_git_wrote_it(text: str) -> str:
    # Git writes its own lines with LF, so a CRLF there means a converted file.
    if re.search(rf"^({FILE_HEADER}|From 0{{40}} ).*\r\n", text, re.MULTILINE):
        text = text.replace("\r\n", "\n")
    # Nor does it end them with spaces, as text copied from a terminal does.
    if re.search(rf"^{FILE_HEADER}.*[ \t]$", text, re.MULTILINE):
        text = "\n".join(line.rstrip(" \t") for line in text.split("\n"))
    return text


def _message(text: str) -> str:
    first = re.search(rf"^{FILE_HEADER}", text, re.MULTILINE)
    return text[: first.start()] if first else text
