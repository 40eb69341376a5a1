# SPDX-License-Identifier: Apache-2.0
"""The cache of merged trees, shared safely among processes.

A tree is built under a temporary name and renamed, so it is whole or absent. The first
process of a launch verifies it, and replaces any file that was lost or has gone stale.
Builders and pruners hold the cache's lock file. A process that runs from a tree
holds a shared lock on its manifest until it exits.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.tree import MANIFEST, damaged_files, sync, write_tree

if TYPE_CHECKING:
    from vllm_overlay.core.merge import Merge

_TREE_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{12}")
_SCRATCH_NAME = re.compile(r"\.partial-[0-9a-f]{16}")


def tree_path(merge: Merge, cache: Path) -> Path:
    """Where the tree for this patch set on this install is, or would be."""
    return cache / f"{merge.digest}-{merge.install.fingerprint()[:12]}"


def acquire(merge: Merge, cache: Path) -> Path:
    """Return the tree, built if need be, and keep it for this process's lifetime."""
    if cache.is_relative_to(merge.install.package):
        raise OverlayError(
            f"the cache {cache} is inside the installed vLLM. Set VLLM_OVERLAY_CACHE "
            "to another directory."
        )
    tree = tree_path(merge, cache)
    try:
        if (tree / MANIFEST).exists() and damaged_files(merge, tree):
            _repair(merge, tree)
        while not hold(tree):
            _build(merge, tree)
    except OSError as error:
        raise OverlayError(
            f"cannot build the patched vLLM in {cache}: {error}. Set "
            "VLLM_OVERLAY_CACHE to a writable directory with 200 MB free, or run "
            "`vllm-overlay build` as a user who can write there."
        ) from None
    return tree


def prune(cache: Path, keep: Path | None) -> list[tuple[Path, str]]:
    """Remove each tree but `keep` that no process runs from; say what was done."""
    if not cache.is_dir():
        return []
    with _exclusive(cache):
        return [
            (tree, "kept: current" if tree == keep else _remove_if_idle(tree))
            for tree in sorted(cache.iterdir())
            if _TREE_NAME.fullmatch(tree.name)
        ]


def hold(tree: Path) -> bool:
    """Keep the tree from being pruned while this process runs, if it exists."""
    try:
        descriptor = os.open(tree / MANIFEST, os.O_RDONLY)
    except FileNotFoundError:
        return False
    # Where the file system has no locks, `prune` cannot lock either and keeps all.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    # The tree may have been pruned between opening and locking.
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), os.stat(tree / MANIFEST)):
            return True
    os.close(descriptor)
    return False


def _build(merge: Merge, tree: Path) -> None:
    tree.parent.mkdir(parents=True, exist_ok=True)
    with _exclusive(tree.parent):
        if tree.exists():
            if (tree / MANIFEST).exists():
                return
            _discard(tree)  # Something else, such as a cache cleaner, damaged it.
        try:
            with _staged(merge, tree.parent) as scratch:
                scratch.rename(tree)
        except OSError:
            # Without a working lock, another builder may have finished first.
            if not (tree / MANIFEST).exists():
                raise


def _repair(merge: Merge, tree: Path) -> None:
    """File by file, since other processes may be running from the tree."""
    with _exclusive(tree.parent):
        if not (tree.exists() and (damaged := damaged_files(merge, tree))):
            return
        with _staged(merge, tree.parent) as scratch:
            for path in damaged:
                (tree / path).parent.mkdir(parents=True, exist_ok=True)
                (scratch / path).replace(tree / path)
                # Its bytecode could match by size and by whole seconds.
                Path(cache_from_source(tree / path)).unlink(missing_ok=True)


@contextmanager
def _staged(merge: Merge, cache: Path) -> Iterator[Path]:
    """A whole tree on the disk, under a temporary name."""
    # Not mkdtemp: its mode 0700 would lock other users out of the tree.
    scratch = _scratch(cache)
    try:
        scratch.mkdir()
        write_tree(merge, scratch)
        sync(scratch)
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_if_idle(tree: Path) -> str:
    try:
        # NFS grants an exclusive lock only on a file that is open for writing.
        with (tree / MANIFEST).open("r+b") as manifest:
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _discard(tree)
    except FileNotFoundError:
        _discard(tree)
    except BlockingIOError:
        return "kept: in use"
    except OSError as error:
        return f"kept: {error.strerror}"
    return "removed"


def _scratch(cache: Path) -> Path:
    return cache / f".partial-{os.urandom(8).hex()}"


def _discard(tree: Path) -> None:
    shutil.rmtree(tree.rename(_scratch(tree.parent)), ignore_errors=True)


@contextmanager
def _exclusive(cache: Path) -> Iterator[None]:
    """Wait for other builders, and clear away what killed ones left behind."""
    try:
        lock = os.open(cache / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except PermissionError:
        # Another user's lock file. Local file systems lock it read-only too.
        if not (cache / ".lock").exists():
            raise
        lock = os.open(cache / ".lock", os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            for path in cache.iterdir():
                if _SCRATCH_NAME.fullmatch(path.name):
                    shutil.rmtree(path, ignore_errors=True)
        yield
    finally:
        os.close(lock)
