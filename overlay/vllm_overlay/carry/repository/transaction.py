# SPDX-License-Identifier: Apache-2.0
"""Change several files, so that an error or an interrupt leaves all as they were."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import Changes
from vllm_overlay.core.output import write_atomically
from vllm_overlay.core.text import read_if_file

_INTERRUPTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


@contextmanager
def all_or_nothing(
    files: Iterable[Path], undo: Callable[[], object] = lambda: None
) -> Iterator[None]:
    """Restore the files, and call `undo`, if the block fails or is interrupted.

    Signals wait until the block has ended. Child processes inherit that, so git is
    never stopped while it holds a lock.
    """
    saved = {file: (read_if_file(file), _mode(file)) for file in files}
    absent = {
        parent for file in saved for parent in file.parents if not parent.exists()
    }
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
    try:
        yield
        # One that is ignored, as SIGHUP is under nohup, interrupts nothing.
        pending = signal.sigpending() & _INTERRUPTS
        if any(signal.getsignal(each) != signal.SIG_IGN for each in pending):
            raise KeyboardInterrupt
    except BaseException:
        for file, (data, mode) in saved.items():
            _put(file, data, mode)
        for directory in sorted(absent, reverse=True):
            with suppress(OSError):
                directory.rmdir()
        undo()
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def write_files(root: Path, changes: Changes) -> list[str]:
    """Make the changes, and return the paths that were not already so."""
    needed = [
        path for path, data in changes.items() if read_if_file(root / path) != data
    ]
    try:
        with all_or_nothing(root / path for path in needed):
            for path in needed:
                _put(root / path, changes[path], _mode(root / path))
    except OSError as error:
        raise OverlayError(
            f"cannot write in {root}: {error}. Nothing changed."
        ) from None
    for path in needed:
        if changes[path] is None:
            _remove_empty_parents(root, path)
    return needed


def _mode(file: Path) -> int | None:
    return file.stat().st_mode & 0o777 if file.is_file() else None


def _put(file: Path, data: bytes | None, mode: int | None) -> None:
    if read_if_file(file) == data:
        return
    if data is None:
        file.unlink()
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, data)
    if mode is not None:
        os.chmod(file, mode)


def _remove_empty_parents(root: Path, path: str) -> None:
    with suppress(OSError):
        for parent in Path(path).parents[:-1]:
            (root / parent).rmdir()
