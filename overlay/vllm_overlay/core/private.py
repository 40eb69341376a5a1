# SPDX-License-Identifier: Apache-2.0
"""Private patch sets, which `VLLM_OVERLAY_PATCHES` adds on top of the overlay's own."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.patch import patch_name, trailers
from vllm_overlay.core.series import JOURNAL, Series
from vllm_overlay.core.text import read_text

# A name goes in comma-separated lists, and on a line of its own in `series`.
_NAME = re.compile(r"(?!all$)[^\s,#/.][^\n,#/]*(?<!\s)")
# Control characters but the tab, line separators, and bytes that are not UTF-8.
_UNFIT = re.compile(r"[\0-\x08\n-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class PrivateSet(Series):
    """One directory, `overlay`, holds the patches and also their modules, in `vllm/`.

    It has the same lists as `patches/`, and each of them is optional.
    """

    private: ClassVar[bool] = True

    @property
    def root(self) -> Path:
        return self.overlay

    @property
    def directory(self) -> Path:
        return self.overlay

    @property
    def has_base(self) -> bool:
        """Without a base version, the set is taken to be for the release in hand."""
        return (self.directory / "base-version").exists()

    def base_version(self) -> str:
        return super().base_version() if self.has_base else self.selected or ""

    def for_version(self, version: str) -> Self:
        if self.has_base:
            return super().for_version(version)
        return replace(self, selected=version.partition("+")[0])

    def is_empty(self) -> bool:
        return not (self._listed() or self.former_patches())

    def file_names(self) -> dict[str, str]:
        return {} if self.is_empty() else super().file_names()

    def check(self) -> None:
        """Refuse a set of which any part would be left out in silence."""
        if not self.directory.is_dir():
            raise OverlayError(
                f"VLLM_OVERLAY_PATCHES names {self.directory}, which is not a "
                "directory. Give the directory that holds the patches."
            )
        if self.is_empty():
            raise OverlayError(
                f"{self.directory} holds no .patch or .diff file, or its series lists "
                "none. Add one, or take the directory out of VLLM_OVERLAY_PATCHES."
            )
        for file in self.file_names().values():
            check_name(patch_name(file), f"Rename {self.directory / file}")
        if unlisted := self._files_not_in_series():
            raise OverlayError(
                f"{self.directory / 'series'} does not list {min(unlisted)}. Add its "
                "line, with a # in front if it is not to be applied."
            )
        if strays := self._modules_of_no_patch():
            raise OverlayError(
                f"no patch ships {self.directory / min(strays)}. Add the line `Ships: "
                f"{min(strays)}` above the diff of the patch that needs it, or remove "
                "the file."
            )

    def _listed(self) -> list[str]:
        if (self.directory / "series").exists():
            return super()._listed()
        return sorted({file.name for file in self._patch_files()})

    def _files_not_in_series(self) -> set[str]:
        series = self.directory / "series"
        if not series.exists():
            return set()
        text, names = read_text(series), {file.name for file in self._patch_files()}
        whole = r"(?<![^\s#]){}(?![^\s#])".format
        return {name for name in names if not re.search(whole(re.escape(name)), text)}

    def _modules_of_no_patch(self) -> set[str]:
        modules = {
            str(file.relative_to(self.overlay))
            for file in (self.overlay / "vllm").rglob("[!.]*")
            if file.is_file() and file.suffix != ".pyc"
        }
        for file in self._patch_files() if modules else ():
            modules -= set(trailers(read_text(file), "Ships"))
        return modules


def check_name(name: str, fix: str) -> None:
    if not _NAME.fullmatch(name) or _UNFIT.search(name):
        raise OverlayError(
            f"{name!r} cannot be a patch's name. {fix}: a name is one line of UTF-8, "
            "has no ',', '#' or '/', does not start with '.', and is not 'all'."
        )


def patch_sets(series: Series, directories: Iterable[Path]) -> list[Series]:
    """The overlay's set, then the private ones, once all are known to be sound."""
    private = [PrivateSet(directory) for directory in directories]
    for each in (series, *private):
        if (each.root / JOURNAL).exists():
            raise OverlayError(
                f"a command is rewriting {each.root}, or was killed while it did. Run "
                "that `export`, `import` or `rebase` again."
            )
    for each in private:
        each.check()
    owners([series, *private])
    return [series, *private]


def owners(sets: Iterable[Series]) -> dict[str, Series]:
    """The set that each patch's name belongs to, in the order of application."""
    found: dict[str, Series] = {}
    for each in sets:
        for name in dict.fromkeys([*each.file_names(), *each.former_patches()]):
            if (other := found.setdefault(name, each)) is not each:
                raise OverlayError(
                    f"two patches are named {name}: {_place(other, name)} and "
                    f"{_place(each, name)}. Rename the second, or remove it."
                )
    return found


def _place(series: Series, name: str) -> Path:
    return series.directory / series.file_names().get(name, "upstreamed")
