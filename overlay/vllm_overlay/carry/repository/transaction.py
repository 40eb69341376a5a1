# SPDX-License-Identifier: Apache-2.0
"""Change several files, so that an error or an interrupt leaves all as they were."""

import os
import signal
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from vllm_overlay.carry.repository.journal import Journal
from vllm_overlay.core.applier import Changes, Modes
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import locked, write_atomically
from vllm_overlay.core.text import is_executable, read_if_file

_INTERRUPTS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


@contextmanager
def all_or_nothing(
    files: Iterable[Path],
    undo: Callable[[], object] = lambda: None,
    home: Path | None = None,
    contents: Mapping[Path, bytes | None] | None = None,
    note: str = "",
) -> Iterator[None]:
    """Call `undo` and restore the files, if the block fails or is interrupted.

    With a `home` for the journal, the block must replace files, not write into them.
    Signals wait until the block has ended. Child processes inherit that, so git is
    never stopped while it holds a lock.
    """
    with ExitStack() as stack:
        links = home is not None
        home = home or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        journal = Journal(home, links)
        stack.enter_context(locked(home))
        if journal.directory.exists():
            raise OverlayError(f"another command was just killed in {home}. Try again.")
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        try:
            journal.begin(files, contents or {}, note)
            yield
            # One that is ignored, as SIGHUP is under nohup, interrupts nothing.
            pending = signal.sigpending() & _INTERRUPTS
            if any(signal.getsignal(each) != signal.SIG_IGN for each in pending):
                raise KeyboardInterrupt
        except BaseException:
            try:
                undo()
                journal.restore(keep_edits=False)
            except (OSError, OverlayError) as error:
                raise OverlayError(
                    f"a change failed, and so did undoing it: {error}. The old files "
                    f"are in {journal.directory}. Run the command again to go on."
                ) from None
            raise
        journal.discard()


@contextmanager
def editing(*roots: Path) -> Iterator[None]:
    """Keep other commands out of these patch sets, from reading them to writing.

    A missing one is created. It goes again if nothing is written.
    """
    with ExitStack() as stack:
        for root in sorted({each.resolve() for each in roots}):
            missing = [each for each in (root, *root.parents) if not each.exists()]
            while not _enter(root, stack):
                pass  # Another command made it, and has removed it again.
            stack.callback(_remove_if_empty, missing)
        yield


def _enter(root: Path, stack: ExitStack) -> bool:
    with suppress(FileNotFoundError), ExitStack() as own:
        root.mkdir(parents=True, exist_ok=True)
        # While it is open, no new directory can take its number.
        own.callback(os.close, descriptor := os.open(root, os.O_RDONLY))
        own.enter_context(locked(root))
        if os.path.samestat(os.fstat(descriptor), root.stat()):
            stack.push(own.pop_all())
            return True
    return False


def _remove_if_empty(directories: Iterable[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()


def write_files(root: Path, changes: Changes, modes: Modes | None = None) -> list[str]:
    """Make the changes, and return the paths that were not already so."""
    flipped = {
        path
        for path, executable in (modes or {}).items()
        if changes[path] is not None and executable != is_executable(root / path)
    }
    needed = [
        path
        for path, data in changes.items()
        if path in flipped or read_if_file(root / path) != data
    ]
    contents = {root / path: changes[path] for path in needed}
    try:
        if needed:
            root.mkdir(parents=True, exist_ok=True)
            with all_or_nothing(contents, home=root, contents=contents):
                for path in needed:
                    _put(root / path, changes[path], path in flipped)
    except OSError as error:
        raise OverlayError(
            f"cannot write in {root}: {error}. Nothing changed."
        ) from None
    for path in needed:
        if changes[path] is None:
            _remove_if_empty(root / each for each in Path(path).parents[:-1])
    return needed


def _put(file: Path, data: bytes | None, flip_mode: bool) -> None:
    if data is None:
        file.unlink()
        return
    mode = file.stat().st_mode & 0o777 if file.is_file() else None
    if flip_mode:
        mode = 0o644 if is_executable(file) else 0o755
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, data)
    if mode is not None:
        file.chmod(mode)
