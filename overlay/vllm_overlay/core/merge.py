# SPDX-License-Identifier: Apache-2.0
"""Decide each patch's state and apply the series, all in memory."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from vllm_overlay.core.applier import Changes, Modes, apply_diffs, modes_after
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.install import Install
from vllm_overlay.core.patch import Patch, load_patch
from vllm_overlay.core.payload import VENDORED, Payload, payload_of
from vllm_overlay.core.private import PrivateSet, owners, patch_sets
from vllm_overlay.core.series import Series, in_words
from vllm_overlay.core.settings import Settings
from vllm_overlay.core.text import encode
from vllm_overlay.core.upstream import changed, reversible, still_fits

State = Literal["applied", "disabled", "upstream", "not-applicable"]

_DECLARATIONS = "vllm/overlay/paths/"
_ASKED = "disabled by VLLM_OVERLAY_DISABLE"


@dataclass(frozen=True)
class PatchStatus:
    name: str
    state: State
    reason: str = ""


@dataclass(frozen=True)
class Merge:
    install: Install
    vllm_version: str
    patches: tuple[PatchStatus, ...]
    changes: Changes
    # Identifies the patch set, and is the same on every machine that runs it.
    # None if nothing is changed, so that the installed package runs as it is.
    digest: str | None
    modes: Modes = field(default_factory=dict)

    def is_executable(self, path: str) -> bool:
        return self.modes.get(path, self.install.is_executable(path))

    def names(self, state: State) -> list[str]:
        return [patch.name for patch in self.patches if patch.state == state]


def current_merge() -> Merge:
    """What `import vllm` would run in this environment, with the overlay on."""
    return merge(Series.default(), Install.find(), Settings.from_environment())


def merge(series: Series, install: Install, settings: Settings) -> Merge:
    version = install.version()
    if "all" in settings.disabled:
        return Merge(
            install, version, _all_disabled(series, version, settings), {}, None
        )
    sets = [
        each.for_version(version) for each in patch_sets(series, settings.patch_sets)
    ]
    owner = owners(sets)
    if unknown := set(settings.disabled) - set(owner):
        raise OverlayError(
            f"VLLM_OVERLAY_DISABLE names {', '.join(sorted(unknown))}, which is not "
            f"a patch. Choose from {', '.join(owner)} or all."
        )
    _check_version(version, series.releases(), settings)
    statuses = _upstreamed(sets)
    files = {name: found for each in sets for name, found in each.patches().items()}

    patches: dict[str, Patch] = {}
    payloads: dict[str, Payload] = {}
    for name, path in files.items():
        try:
            if isinstance(path, Path):
                patches[name] = _load(path, owner[name])
                payloads[name] = payload_of(patches[name], owner[name])
        except OverlayError:
            if name not in settings.disabled:
                raise

    present = reversible(install, payloads, {n for n in files if owner[n].private})
    changes: Changes = {}
    hasher = hashlib.sha256(encode(version))
    for name, path in files.items():
        if name in present and not still_fits(install, payloads[name], changes):
            status = PatchStatus(name, "upstream", "the installed vLLM already has it")
        elif name in settings.disabled:
            status = PatchStatus(name, "disabled", _ASKED)
        elif isinstance(path, str):
            status = PatchStatus(name, "not-applicable", path)
        elif lacking := _lacking_packages(install, payloads[name]):
            reason = f"the installed vLLM has no {lacking}"
            status = PatchStatus(name, "not-applicable", reason)
        else:
            status = _status_from_requirements(patches[name], statuses)
        statuses[name] = status
        if status.state == "applied":
            _apply(name, payloads[name], owner[name], install, changes)
            hasher.update(encode(f"\0{name}\0{patches[name].text}"))
        if status.state in ("applied", "upstream"):
            _ship(status, payloads[name], owner[name], install, changes)
        elif name in payloads and f"{_DECLARATIONS}__init__.py" in changes:
            _ship(status, _declarations(payloads[name]), owner[name], install, changes)

    for file, data in sorted(changes.items()):
        hasher.update(encode(f"\0{file}\0") + hashlib.sha256(data or b"").digest())
    digest = hasher.hexdigest()[:16] if changes else None
    applied = [name for name, status in statuses.items() if status.state == "applied"]
    diffs = (diff for name in applied for diff in payloads[name].diffs)
    modes = modes_after(diffs, install.is_executable)
    return Merge(install, version, tuple(statuses.values()), changes, digest, modes)


def _all_disabled(
    series: Series, version: str, settings: Settings
) -> tuple[PatchStatus, ...]:
    """This is the way out in an emergency, so a damaged set only goes unlisted."""
    statuses: dict[str, PatchStatus] = {}
    for each in (series, *map(PrivateSet, settings.patch_sets)):
        with suppress(OverlayError, OSError):
            selected = each.for_version(version)
            statuses |= _upstreamed([selected])
            for name in selected.patches():
                statuses[name] = PatchStatus(name, "disabled", _ASKED)
    return tuple(statuses.values())


def _upstreamed(sets: list[Series]) -> dict[str, PatchStatus]:
    return {
        name: PatchStatus(name, "upstream", f"vLLM {each.release()} has it")
        for each in sets
        for name in each.upstreamed()
    }


def _load(path: Path, series: Series) -> Patch:
    if not path.is_file():
        raise OverlayError(
            f"the series lists {path.name}, which is missing from {path.parent}. "
            "Restore the file, or remove its line."
        )
    return load_patch(path, series.private)


def _declarations(payload: Payload) -> Payload:
    """A patch that is left out still declares its variables, so vLLM accepts them."""
    files = payload.files.items()
    declared = {
        path: source for path, source in files if path.startswith(_DECLARATIONS)
    }
    return replace(payload, files=declared)


def _check_version(version: str, releases: list[str], settings: Settings) -> None:
    if version.partition("+")[0] not in releases and not settings.allow_untested:
        raise OverlayError(
            f"the patches are for vLLM {in_words(releases)}, but {version} is "
            f"installed. Install vllm=={releases[0]}, or set "
            "VLLM_OVERLAY_ALLOW_UNTESTED=1 to try them anyway, or "
            "VLLM_OVERLAY_DISABLE=all to run stock."
        )


def _status_from_requirements(
    patch: Patch, earlier: dict[str, PatchStatus]
) -> PatchStatus:
    for name in patch.requires:
        if name not in earlier:
            raise OverlayError(
                f"patch {patch.name} requires {name}, which the series does not list "
                "before it. Correct its Requires: line, or the order."
            )
        if (state := earlier[name].state) in ("disabled", "not-applicable"):
            return PatchStatus(patch.name, state, f"requires {name}, which is {state}")
    note = f"without {', '.join(patch.left_out)}" if patch.left_out else ""
    return PatchStatus(patch.name, "applied", note)


def _lacking_packages(install: Install, payload: Payload) -> str:
    paths = (f"{VENDORED}/{package}" for package in sorted(payload.packages))
    return ", ".join(p for p in paths if install.read(f"{p}/__init__.py") is None)


def _apply(
    name: str, payload: Payload, series: Series, install: Install, changes: Changes
) -> None:
    try:
        changes.update(apply_diffs(payload.diffs, changed(install, changes)))
    except OverlayError as error:
        fix = (
            "Move it to this release with `vllm-overlay rebase`"
            if series.private
            else "Install an unmodified, supported vLLM"
        )
        raise OverlayError(
            f"patch {name} does not apply to {install.package}: {error}. {fix}, or "
            f"leave the patch out with VLLM_OVERLAY_DISABLE={name}."
        ) from None


def _ship(
    patch: PatchStatus,
    payload: Payload,
    series: Series,
    install: Install,
    changes: Changes,
) -> None:
    for path, source in payload.files.items():
        data, installed = series.shipped(patch.name, source), install.read(path)
        if changes.get(path, data) != data and installed is None:
            raise OverlayError(
                f"patch {patch.name} ships {path}, and an earlier patch has another "
                "file of that name. Rename it, or change that file with a diff."
            )
        if installed is None:
            changes[path] = data
        elif patch.state == "applied" and installed != data:
            raise OverlayError(
                f"patch {patch.name} ships {path}, but {install.package} already has "
                "another file of that name. Install an unmodified vLLM, or leave the "
                f"patch out with VLLM_OVERLAY_DISABLE={patch.name}."
            )
