# SPDX-License-Identifier: Apache-2.0
"""Write the merged tree: the installed files, our modules and the patched files."""

import json
import os
import shutil
from pathlib import Path

from vllm_overlay.core.merge import Merge

# `vllm/overlay_envs.py` reads the digest from this file.
MANIFEST = "vllm/overlay_manifest.json"
_LARGE_BYTES = 1 << 20


def write_tree(merge: Merge, tree: Path) -> None:
    """Fill the empty directory `tree` with a `vllm` package.

    Source files are copied, because vLLM resolves `__file__`: a linked module
    would read the stock configs and headers beside its target. Copies keep their
    times, so that the install's bytecode stays valid.
    """
    made: set[str] = set()
    for path, status in merge.install.walk(bytecode=True):
        if _source_of(f"vllm/{path}") in merge.changes:
            continue
        source, target = f"{merge.install.package}/{path}", f"{tree}/vllm/{path}"
        if (parent := os.path.dirname(target)) not in made:
            os.makedirs(parent, exist_ok=True)
            made.add(parent)
        if status.st_size >= _LARGE_BYTES and _is_elf(source):
            os.symlink(source, target)
            continue
        shutil.copyfile(source, target)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
        if status.st_mode & 0o111:
            os.chmod(target, status.st_mode & 0o777)

    manifest = json.dumps({"digest": merge.digest, "patches": merge.names("applied")})
    for path, data in {**merge.changes, MANIFEST: manifest.encode()}.items():
        if data is not None:
            (tree / path).parent.mkdir(parents=True, exist_ok=True)
            (tree / path).write_bytes(data)
            if merge.modes.get(path, merge.install.is_executable(path)):
                os.chmod(tree / path, 0o755)


def _source_of(path: str) -> str:
    """Map a bytecode file to its source, and any other file to itself."""
    package, cached, name = path.rpartition("/__pycache__/")
    return f"{package}/{name.partition('.')[0]}.py" if cached else path


def _is_elf(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"
