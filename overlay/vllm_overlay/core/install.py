# SPDX-License-Identifier: Apache-2.0
"""Find the installed vLLM behind the shim, without importing it."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.text import encode, is_executable, read_if_file

_LARGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Install:
    # The `vllm` package directory.
    package: Path

    @classmethod
    def find(cls) -> "Install":
        """The package that `import vllm` would load if there were no shim."""
        for init in _candidates():
            if init.is_file() and not is_shim(init):
                return cls(init.parent.resolve())
        raise OverlayError(
            f"vLLM is not installed for {sys.executable}. Install it, or activate "
            "the environment that has it."
        )

    def version(self) -> str:
        """What `vllm.__version__` reports, or else what the installer recorded."""
        generated = self.read("vllm/_version.py") or b""
        if found := re.search(rb"^__version__ *=.*?['\"](.+?)['\"]", generated, re.M):
            return found[1].decode()
        record = self._record()
        return record.parent.stem.removeprefix("vllm-") if record else "unknown"

    def read(self, path: str) -> bytes | None:
        """Read a file given as `vllm/...`; None if there is none."""
        return read_if_file(self.package / path.removeprefix("vllm/"))

    def is_executable(self, path: str) -> bool:
        return is_executable(self.package / path.removeprefix("vllm/"))

    def walk(self, bytecode: bool) -> Iterator[tuple[str, os.stat_result]]:
        """Yield each file's path below the package, and its status, in order."""

        def below(prefix: str) -> Iterator[tuple[str, os.stat_result]]:
            with os.scandir(f"{self.package}/{prefix}") as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
            for entry in entries:
                if entry.is_file():
                    yield prefix + entry.name, entry.stat()
                elif entry.is_dir() and (bytecode or entry.name != "__pycache__"):
                    yield from below(f"{prefix}{entry.name}/")

        return below("")

    @functools.cached_property
    def files(self) -> dict[str, os.stat_result]:
        """Every file but the bytecode, as it was when this was first asked."""
        return dict(self.walk(bytecode=False))

    def fingerprint(self) -> str:
        """A hash of vLLM's place, and of all that a tree copies from it.

        It reads the files, because an image build can give an edited file its old time,
        and an unchanged one a new time.
        """
        hasher = hashlib.sha256(encode(str(self.package)))
        for name, status in self.files.items():
            hasher.update(encode(f"\0{name} {status.st_size}\0"))
            if not is_run(path := f"{self.package}/{name}", status):
                with open(path, "rb", buffering=0) as file:
                    hasher.update(file.read())
        return hasher.hexdigest()

    def _record(self) -> Path | None:
        return max(self.package.parent.glob("vllm-*.dist-info/RECORD"), default=None)


def is_run(path: str, status: os.stat_result) -> bool:
    """Whether it is a library or a program, which a tree only links to."""
    suspect = status.st_mode & 0o111 or status.st_size >= _LARGE_BYTES
    if not (suspect or ".so" in os.path.basename(path)):
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"


def is_shim(init: Path) -> bool:
    return b"vllm_overlay.core.shim" in init.read_bytes()


def _candidates() -> Iterator[Path]:
    for finder in sys.meta_path:
        if finder is PathFinder:
            yield from (Path(entry, "vllm", "__init__.py") for entry in sys.path)
        # An editable install registers a finder of its own.
        elif hasattr(finder, "find_spec"):
            spec = finder.find_spec("vllm", None)
            if spec is not None and spec.origin is not None:
                yield Path(spec.origin)
