# SPDX-License-Identifier: Apache-2.0
"""Write and verify the merged tree: the installed files, with the patches applied."""

from __future__ import annotations

import errno
import filecmp
import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_overlay.core.install import is_run
from vllm_overlay.core.text import read_if_file

if TYPE_CHECKING:
    from vllm_overlay.core.merge import Merge

# `vllm/overlay_envs.py` reads the digest from this file.
MANIFEST = "vllm/overlay_manifest.json"
_SYNC_THREADS = 16


def write_tree(merge: Merge, tree: Path) -> None:
    """Fill the empty directory `tree` with a `vllm` package.

    Source files are copied, because vLLM resolves `__file__`: a linked module
    would read the stock configs and headers beside its target. Copies keep their
    times, so that the install's bytecode stays valid. Libraries and programs are
    linked, since the cache's file system may not let them run.
    """
    made: set[str] = set()
    for path, status in merge.install.walk(bytecode=True):
        if _source_of(f"vllm/{path}") in merge.changes:
            continue
        source, target = f"{merge.install.package}/{path}", f"{tree}/vllm/{path}"
        if (parent := os.path.dirname(target)) not in made:
            os.makedirs(parent, exist_ok=True)
            made.add(parent)
        if is_run(source, status):
            os.symlink(source, target)
            continue
        shutil.copyfile(source, target)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
        if status.st_mode & 0o111:
            os.chmod(target, status.st_mode & 0o777)

    for path, data in _own_files(merge).items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        if (tree / path).is_dir():  # All that is left of it is stray bytecode.
            shutil.rmtree(tree / path)
        (tree / path).write_bytes(data)
        if merge.is_executable(path):
            os.chmod(tree / path, 0o755)


def damaged_files(merge: Merge, tree: Path) -> list[str]:
    """The paths that do not hold what `write_tree` would put there now."""
    own = _own_files(merge).items()
    damaged = [path for path, data in own if read_if_file(tree / path) != data]
    package, root = str(merge.install.package), str(tree)
    for name, source in merge.install.files.items():
        if (path := f"vllm/{name}") in merge.changes:
            continue
        try:
            copy = os.stat(f"{root}/{path}")
            if copy.st_size == source.st_size and (
                copy.st_mtime_ns == source.st_mtime_ns
                or filecmp.cmp(f"{package}/{name}", f"{root}/{path}", shallow=False)
            ):
                continue
        except FileNotFoundError:
            pass
        damaged.append(path)
    return damaged


def sync(tree: Path) -> None:
    """Get the tree onto the disk. Python checks its bytecode by itself."""
    from concurrent.futures import ThreadPoolExecutor

    paths = []
    for parent, directories, files in os.walk(tree):
        directories[:] = set(directories) - {"__pycache__"}
        paths += [parent, *(f"{parent}/{name}" for name in files)]
    # The file system commits the requests of several threads together.
    with ThreadPoolExecutor(_SYNC_THREADS) as pool:
        list(pool.map(_sync_one, paths))


def _sync_one(path: str) -> None:
    if not os.path.islink(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems have no such call.
                raise
        finally:
            os.close(descriptor)


def _own_files(merge: Merge) -> dict[str, bytes]:
    fields: dict[str, object] = {
        "digest": merge.digest,
        "patches": merge.names("applied"),
    }
    if left_out := merge.left_out():
        fields["left_out"] = left_out
    manifest = json.dumps(fields)
    files = {path: data for path, data in merge.changes.items() if data is not None}
    return files | {MANIFEST: manifest.encode()}


def _source_of(path: str) -> str:
    """Map a bytecode file to its source, and any other file to itself."""
    package, cached, name = path.rpartition("/__pycache__/")
    return f"{package}/{name.partition('.')[0]}.py" if cached else path
