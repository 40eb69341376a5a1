# SPDX-License-Identifier: Apache-2.0
"""The patch set on disk: `patches/` and the `overlay/` directory beside it.

`patches/` is written for the newest supported vLLM release. An older release has a
subdirectory for the patches that differ, and takes the others from the next newer one.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.patch import first_release, patch_name
from vllm_overlay.core.settings import overlay_above
from vllm_overlay.core.text import read_entries, read_text

# Where a wheel keeps `overlay/` and `patches/`: inside this package, off sys.path.
_BUNDLE = "_bundled"
_VERSION = re.compile(r"(\d+(?:\.\d+)*)([a-z0-9.]*)")
SUFFIXES = (".patch", ".diff")
# Every process reads each shipped file into memory.
MAX_SHIPPED_BYTES = 1 << 30
# A directory that exists while a command is replacing several files.
JOURNAL = ".vllm-overlay-journal"


@dataclass(frozen=True)
class Series:
    # The directory that goes on PYTHONPATH.
    overlay: Path
    # The supported vLLM release whose patches these are. None means the newest.
    selected: str | None = None
    private: ClassVar[bool] = False

    @classmethod
    def default(cls) -> "Series":
        """The patch set that this package came with."""
        package = Path(__file__).parents[1]
        bundled = package / _BUNDLE / "overlay"
        return cls(overlay_above(bundled / "vllm" if bundled.is_dir() else package))

    @property
    def is_bundled(self) -> bool:
        return self.overlay.parent.name == _BUNDLE

    @property
    def root(self) -> Path:
        """The directory that holds both the patches and their modules."""
        return self.overlay.parent

    @property
    def directory(self) -> Path:
        return self.root / "patches"

    def base_version(self) -> str:
        """The newest vLLM release that the patches are written against."""
        path = self.directory / "base-version"
        entries = read_entries(path)
        if len(entries) != 1:
            raise OverlayError(f"{path} must hold one vLLM version. Restore the file.")
        return entries[0]

    def releases(self) -> list[str]:
        """The supported vLLM releases, newest first."""
        base, path = self.base_version(), self.directory / "older-releases"
        older = set(read_entries(path)) - {base} if path.exists() else set()
        for release in older:
            if not _VERSION.fullmatch(release):
                raise OverlayError(
                    f"{path} lists {release[:80]!r}. Each line must be one vLLM "
                    "version, such as 0.35.0."
                )
        return [base, *sorted(older, key=version_order, reverse=True)]

    def release(self) -> str:
        return self.selected or self.base_version()

    def for_version(self, version: str) -> Self:
        """The patches for this vLLM, or else those of the nearest supported release."""
        releases = self.releases()
        if (exact := version.partition("+")[0]) in releases:
            return replace(self, selected=exact)
        # A build without git's tags calls itself 0.1.dev, whatever its age.
        numbers = () if version.startswith("0.1.dev") else version_order(version)[0]
        earlier = (each for each in releases if version_order(each)[0] <= numbers)
        nearest = next(earlier, releases[-1]) if numbers else releases[0]
        return replace(self, selected=nearest)

    def candidates(self, version: str) -> list[str]:
        """The releases whose patches could be this vLLM's, the likeliest first."""
        releases, nearest = self.releases(), self.for_version(version).release()
        if version.partition("+")[0] in releases:
            return [nearest]
        if version.startswith("0.1.dev") or not version_order(version)[0]:
            return releases
        # A nightly is named after the last release, and may be nearer to the next.
        return releases[releases.index(nearest) :: -1]

    def directory_of(self, release: str) -> Path:
        newest = release == self.base_version()
        return self.directory if newest else self.directory / release

    def upstreamed(self) -> list[str]:
        """Former patches that this release has. Their names stay valid."""
        former = self.former_patches()
        files = self.file_names() if former else {}
        return [
            name for name in former if name not in files or not self._find(files[name])
        ]

    def shipped(self, patch: str, path: str) -> bytes:
        """Read a file that the patch names in a `Ships:` trailer."""
        source = self.overlay / path
        if not source.is_file():
            raise OverlayError(
                f"patch {patch} ships {source}, which is missing. Restore the file, or "
                "remove its Ships: line from the patch."
            )
        if source.stat().st_size > MAX_SHIPPED_BYTES:
            raise OverlayError(
                f"patch {patch} ships {source}, which is over the limit of "
                f"{MAX_SHIPPED_BYTES >> 30} GiB. Keep it outside the overlay, and have "
                "the patch read it from there."
            )
        return source.read_bytes()

    def patch_files(self) -> dict[str, Path]:
        """This release's patch files by name, in the order of application."""
        return {
            name: found
            for name, found in self.patches().items()
            if isinstance(found, Path)
        }

    def patches(self) -> dict[str, Path | str]:
        """Each patch's file, or the reason why this release has none."""
        upstreamed = self.upstreamed()
        return {
            name: self._file_or_reason(file)
            for name, file in self.file_names().items()
            if name not in upstreamed
        }

    def _file_or_reason(self, file: str) -> Path | str:
        if (path := self._find(file)) is None:
            for release in self.releases():
                if (self.directory_of(release) / file).is_file():
                    return f"it is written only for vLLM {release}"
            return self.directory / file  # Reported as missing when it is read.
        release = self.release()
        since = release != self.base_version() and first_release(read_text(path))
        if since and version_order(since) > version_order(release):
            return f"it needs vLLM {since} or later"
        return path

    def _find(self, file: str) -> Path | None:
        """This release's own copy, or else that of the nearest newer release."""
        releases = self.releases()
        chain = releases[releases.index(self.release()) :: -1]
        paths = (self.directory_of(release) / file for release in chain)
        return next((path for path in paths if path.is_file()), None)

    def former_patches(self) -> list[str]:
        """The patches that the newest release has taken."""
        path = self.directory / "upstreamed"
        return read_entries(path) if path.exists() else []

    def file_names(self) -> dict[str, str]:
        """The series, which all releases share: each file's name by its patch's."""
        listing = self.directory / "series"
        files: dict[str, str] = {}
        for entry in self._listed():
            name = patch_name(entry)
            if "/" in entry or "\0" in entry or not entry.endswith(SUFFIXES):
                raise OverlayError(
                    f"{listing} lists {entry[:80]!r}. Each line must be the name of "
                    "one NNNN-name.patch file in the same directory."
                )
            if name in files:
                raise OverlayError(f"{listing} lists {name} twice. Remove one line.")
            files[name] = entry
        if not files and not self.former_patches():
            raise OverlayError(
                f"{listing} lists no patch. Restore it; to run stock vLLM, set "
                "VLLM_OVERLAY_DISABLE=all."
            )
        return files

    def unlisted_files(self) -> list[Path]:
        """The patch files of all releases that the series does not turn on."""
        listed = self._listed()
        return [file for file in self._patch_files() if file.name not in listed]

    def _patch_files(self) -> list[Path]:
        return [
            file
            for release in self.releases()
            for file in sorted(self.directory_of(release).glob("[!.]*"))
            if file.name.endswith(SUFFIXES)
        ]

    def _listed(self) -> list[str]:
        return read_entries(self.directory / "series")


def version_order(version: str) -> tuple[tuple[int, ...], bool, str]:
    """A sort key: the numbers, then pre-releases before the release and its posts."""
    found = _VERSION.match(version)
    if found is None:
        return (), False, version
    final = not found[2] or found[2].startswith(".post")
    return tuple(map(int, found[1].split("."))), final, found[2]


def in_words(releases: list[str], conjunction: str = "and") -> str:
    """Such as "0.37.0, 0.36.0 and 0.35.0"."""
    *first, last = releases
    return f"{', '.join(first)} {conjunction} {last}" if first else last
