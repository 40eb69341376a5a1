# SPDX-License-Identifier: Apache-2.0
"""Tables for people, and files that are written whole or not at all."""

import fcntl
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from vllm_overlay.core.errors import OverlayError

_held: ContextVar[tuple[Path, ...]] = ContextVar("held", default=())


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out a table that reads well both in a terminal and as Markdown."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells
    )


def announce(step: str) -> None:
    """Say what a slow command is doing, apart from its results."""
    print(f"{step}...", file=sys.stderr, flush=True)


def check_writable(path: Path | None, option: str = "--json") -> None:
    """Fail now, not after minutes of work."""
    if path is None:
        return
    target = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
        raise OverlayError(
            f"cannot write {path}. Give {option} a file in a writable directory."
        )


def check_only(only: list[str], choices: list[str], also: Iterable[str] = ()) -> None:
    """`also` has names that are accepted, but not offered."""
    unknown = sorted(set(only).difference(choices, also))
    if unknown or not only:
        raise OverlayError(
            f"--only names {', '.join(unknown) or 'nothing'}. Choose from "
            f"{', '.join(choices)}."
        )


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Wait for other processes. One that holds the lock may take it again."""
    if (directory := directory.resolve()) in _held.get():
        yield
        return
    descriptor = os.open(directory, os.O_RDONLY)
    before = _held.set((*_held.get(), directory))
    try:
        with suppress(OSError):  # NFS locks no directory. Writes are still atomic.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        _held.reset(before)
        os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        with suppress(FileNotFoundError):
            partial.chmod(path.stat().st_mode & 0o777)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
