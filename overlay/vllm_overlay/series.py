# SPDX-License-Identifier: Apache-2.0
"""The patch set on disk: `patches/` and the `overlay/` directory beside it."""

from dataclasses import dataclass
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.patch import patch_name
from vllm_overlay.text import read_entries

# Where a wheel keeps `overlay/` and `patches/`: inside this package, off sys.path.
_BUNDLE = "_bundled"


@dataclass(frozen=True)
class Series:
    # The directory that goes on PYTHONPATH.
    overlay: Path

    @classmethod
    def default(cls) -> "Series":
        """The patch set that this package came with."""
        package = Path(__file__).resolve().parent
        bundled = package / _BUNDLE / "overlay"
        return cls(bundled if bundled.is_dir() else package.parent)

    @property
    def is_bundled(self) -> bool:
        return self.overlay.parent.name == _BUNDLE

    @property
    def directory(self) -> Path:
        return self.overlay.parent / "patches"

    def base_version(self) -> str:
        """The vLLM release that the patches are written against."""
        path = self.directory / "base-version"
        entries = read_entries(path)
        if len(entries) != 1:
            raise OverlayError(f"{path} must hold one vLLM version. Restore the file.")
        return entries[0]

    def upstreamed(self) -> list[str]:
        """Former patches that the base version has. Their names stay valid."""
        path = self.directory / "upstreamed"
        return read_entries(path) if path.exists() else []

    def shipped(self, patch: str, path: str) -> bytes:
        """Read a file that the patch names in a `Ships:` trailer."""
        source = self.overlay / path
        if not source.is_file():
            raise OverlayError(
                f"patch {patch} ships {source}, which is missing. Restore the file, or "
                "remove its Ships: line from the patch."
            )
        return source.read_bytes()

    def patch_files(self) -> dict[str, Path]:
        """Each patch's file by its name, in the order of application."""
        listing = self.directory / "series"
        files: dict[str, Path] = {}
        for entry in read_entries(listing):
            name = patch_name(entry)
            if "/" in entry or "\0" in entry or not entry.endswith(".patch"):
                raise OverlayError(
                    f"{listing} lists {entry[:80]!r}. Each line must be the name of "
                    "one NNNN-name.patch file in the same directory."
                )
            if name in files:
                raise OverlayError(f"{listing} lists {name} twice. Remove one line.")
            files[name] = self.directory / entry
        if not files and not self.upstreamed():
            raise OverlayError(
                f"{listing} lists no patch. Restore it; to run stock vLLM, set "
                "VLLM_OVERLAY_DISABLE=all."
            )
        return files
