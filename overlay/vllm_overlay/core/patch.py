# SPDX-License-Identifier: Apache-2.0
"""One patch: a diff or a mailbox, whose trailers say what it needs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_overlay.core.diff import FILE_HEADER, FIRST_DIFF, FileDiff, parse_diff
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.paths import (
    Naming,
    check_path,
    inside_package,
    is_left_out,
    is_package_relative,
)
from vllm_overlay.core.text import read_text

SHIM = "vllm/__init__.py"
SIGNATURE = "vllm-overlay"
SINCE = re.compile(r"^[ \t]*Since:[ \t]*v?(\d[\w.]*)[ \t\r]*\n", re.MULTILINE)
_ENDING = re.compile(rf"^-- ?\n{SIGNATURE}\s*\Z", re.MULTILINE)
_NEXT_COMMIT = re.compile(r"^(?=From [0-9a-f]{40,64} )", re.MULTILINE)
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
    # The files that it changes and an install does not have, such as tests.
    left_out: tuple[str, ...] = ()

    @property
    def is_relative(self) -> bool:
        """Whether it names its files from inside the package."""
        return any(diff.is_relative for diff in self.diffs)

    @property
    def unsigned(self) -> str:
        """The text without its signature, which may be git's version or our own."""
        return re.sub(r"^-- ?\n[^-+ \n].*\s*\Z", "", self.text, flags=re.MULTILINE)

    @property
    def diff_text(self) -> str:
        return self.unsigned[len(message_of(self.text)) :]


def patch_name(file_name: str) -> str:
    return re.sub(r"^\d+-(?=[^.])|\.(patch|diff)$", "", file_name)


def trailers(message: str, key: str) -> tuple[str, ...]:
    """Return the comma-separated values of every `key:` line in a commit message."""
    lines = re.findall(rf"^[ \t]*{key}:(.*)$", message, re.MULTILINE | re.IGNORECASE)
    values = (value.strip() for line in lines for value in line.split(","))
    return tuple(value for value in values if value)


def first_release(text: str) -> str | None:
    """The oldest vLLM release that a patch is for, from its `Since:` trailer."""
    found = SINCE.search(message_of(text))
    return found[1] if found else None


def load_patch(path: Path, private: bool = False) -> Patch:
    text = read_text(path)
    try:
        return parse_patch(patch_name(path.name), text, private)
    except OverlayError as error:
        fix = (
            "Correct the file, or make it anew with `vllm-overlay import`"
            if private
            else "Restore the patch from version control, or export it again"
        )
        raise OverlayError(f"{path}: {error}. {fix}.") from None


def parse_patch(name: str, text: str, private: bool = False) -> Patch:
    """A `private` patch may not edit vLLM's build, which the overlay never runs."""
    text = _as_git_wrote_it(text)
    messages = messages_of(text)
    ships = trailers(messages, "Ships")
    # A patch may only ship files. Its signature then shows that it is whole.
    signed = _ENDING.search(text) and "\n---\n" not in text
    read = _from_either_root if private else _whole_diffs
    every = [] if messages == text and ships and signed else read(text)
    diffs, left_out = in_package(every, build=not private)
    if every and not diffs and not ships:
        raise OverlayError(
            f"it changes nothing in the vllm package, only {left_out[0]}"
        )
    _check_order(diffs)
    for path in ships:
        check_path(path)
    if SHIM in ships:
        raise OverlayError(f"{SHIM} is the shim, which no patch may ship")
    requires = trailers(messages, "Requires")
    return Patch(name, text, tuple(diffs), ships, requires, tuple(left_out))


def parse_diffs(text: str) -> list[FileDiff]:
    """The diffs of a patch file, which must have some and be whole."""
    return _whole_diffs(_as_git_wrote_it(text))


def parse_private_diffs(text: str) -> list[FileDiff]:
    """The same, of a patch that may name its files from inside the package."""
    return _from_either_root(_as_git_wrote_it(text))


def check_root(diffs: Sequence[FileDiff], package: Path) -> None:
    """A patch that only adds files has no context to show where they belong."""
    if not all(diff.is_relative and diff.creates for diff in diffs):
        return
    names = [diff.path.removeprefix("vllm/") for diff in diffs]
    tops = {name.partition("/")[0] for name in names} - {"benchmarks"}
    if names and not any((package / top).is_dir() for top in tops):
        raise OverlayError(
            f"it adds {names[0]}, which may be inside or outside the vllm package. If "
            f"it is inside, name it vllm/{names[0]} in the patch"
        )


def in_package(
    diffs: list[FileDiff], build: bool = False
) -> tuple[list[FileDiff], list[str]]:
    """The diffs that matter to an install, and the paths of those that do not."""
    kept = [diff for diff in diffs if not all(map(is_left_out, diff.paths))]
    for diff in kept:
        for path in diff.paths:
            check_path(path, edited=build)
        if diff.unsupported:
            raise OverlayError(
                f"{diff.path} is {diff.unsupported}, which is not supported"
            )
    return kept, sorted({diff.path for diff in diffs if is_left_out(diff.path)})


def _check_order(diffs: list[FileDiff]) -> None:
    """`git apply` and `git am` disagree about a file that is changed, then removed."""
    changed = set()
    for diff in diffs:
        if (diff.source or diff.deletes) and diff.paths[0] in changed:
            raise OverlayError(f"it changes {diff.paths[0]}, then moves or deletes it")
        changed.add(diff.path)


def _from_either_root(text: str) -> list[FileDiff]:
    diffs = _whole_diffs(text)
    if not is_package_relative([path for diff in diffs for path in diff.paths]):
        return diffs
    diffs = _whole_diffs(text, inside_package(text))
    return [replace(diff, is_relative=True) for diff in diffs]


def _whole_diffs(text: str, naming: Naming | None = None) -> list[FileDiff]:
    every = []
    for commit in _NEXT_COMMIT.split(text):
        diffs = parse_diff(commit, naming)
        every += diffs
        # A patch that was cut between two hunks is still a well-formed diff.
        stat = _DIFFSTAT.search(message_of(commit))
        promised = int(stat[1] or 0) + int(stat[2] or 0) if stat else 0
        found = sum(diff.changed_lines for diff in diffs)
        # A cover letter has the summary of the commits that follow it.
        if found < promised and every:
            raise OverlayError(
                f"truncated after hunk {len(every[-1].hunks)} of {every[-1].path}: "
                f"its summary counts {promised} changed lines and {found} are there"
            )
    if not every:
        raise OverlayError("it holds no diff, so it is truncated or not a unified diff")
    return every


def _as_git_wrote_it(text: str) -> str:
    # Git writes its own lines with LF, so a CRLF there means a converted file.
    if re.search(rf"^({FILE_HEADER}|From 0{{40}} |@@ -).*\r\n", text, re.MULTILINE):
        text = text.replace("\r\n", "\n")
    # Nor does it end them with spaces, as text copied from a terminal does.
    padded = re.search(rf"^{FILE_HEADER}.*[ \t]$", text, re.MULTILINE)
    if padded or not re.search(r"\S\n", text):
        text = "\n".join(line.rstrip(" \t") for line in text.split("\n"))
    return text


def messages_of(text: str) -> str:
    """Of every commit in a mailbox."""
    return "".join(map(message_of, _NEXT_COMMIT.split(text)))


def message_of(text: str) -> str:
    first = FIRST_DIFF.search(text)
    return text[: first.start()] if first else text
