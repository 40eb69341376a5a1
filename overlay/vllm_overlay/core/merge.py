# SPDX-License-Identifier: Apache-2.0
"""Decide each patch's state and apply the series, all in memory."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from vllm_overlay.core.applier import apply_to_bytes
from vllm_overlay.core.diff import FileDiff
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.install import Install
from vllm_overlay.core.patch import Patch, load_patch
from vllm_overlay.core.payload import VENDORED, Payload, payload_of
from vllm_overlay.core.series import Series, in_words
from vllm_overlay.core.settings import Settings
from vllm_overlay.core.text import encode

State = Literal["applied", "disabled", "upstream", "not-applicable"]
# New contents by `vllm/...` path. None deletes the file.
Changes = dict[str, bytes | None]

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

    def names(self, state: State) -> list[str]:
        return [patch.name for patch in self.patches if patch.state == state]


def current_merge() -> Merge:
    """What `import vllm` would run in this environment, with the overlay on."""
    return merge(Series.default(), Install.find(), Settings.from_environment())


def merge(series: Series, install: Install, settings: Settings) -> Merge:
    version = install.version()
    series = series.for_version(version)
    files = series.patches()
    statuses = {
        name: PatchStatus(name, "upstream", f"vLLM {series.release()} has it")
        for name in series.upstreamed()
    }
    if unknown := set(settings.disabled) - {"all", *files, *statuses}:
        raise OverlayError(
            f"VLLM_OVERLAY_DISABLE names {', '.join(sorted(unknown))}, which is not "
            f"a patch. Choose from {', '.join(files)} or all."
        )
    if "all" in settings.disabled:
        nothing = tuple(PatchStatus(name, "disabled", _ASKED) for name in files)
        return Merge(install, version, (*statuses.values(), *nothing), {}, None)
    _check_version(version, series.releases(), settings)

    patches: dict[str, Patch] = {}
    payloads: dict[str, Payload] = {}
    for name, path in files.items():
        if isinstance(path, str):
            continue
        try:
            if not path.is_file():
                raise OverlayError(
                    f"the series lists {path.name}, which is missing from "
                    f"{path.parent}. Restore the file, or remove its line."
                )
            patches[name] = load_patch(path)
            payloads[name] = payload_of(patches[name], series)
        except OverlayError:
            if name not in settings.disabled:
                raise

    upstream = _already_in(install, payloads)
    changes: Changes = {}
    hasher = hashlib.sha256(encode(version))
    for name, path in files.items():
        if name in upstream:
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
            _apply(name, payloads[name], install, changes)
            hasher.update(encode(f"\0{name}\0{patches[name].text}"))
        if status.state in ("applied", "upstream"):
            _ship(status, payloads[name], series, install, changes)
        elif name in payloads and f"{_DECLARATIONS}__init__.py" in changes:
            _ship(status, _declarations(payloads[name]), series, install, changes)

    for changed, data in sorted(changes.items()):
        hasher.update(encode(f"\0{changed}\0") + hashlib.sha256(data or b"").digest())
    digest = hasher.hexdigest()[:16] if changes else None
    return Merge(install, version, tuple(statuses.values()), changes, digest)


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
                "before it. Correct patches/series."
            )
        if (state := earlier[name].state) in ("disabled", "not-applicable"):
            return PatchStatus(patch.name, state, f"requires {name}, which is {state}")
    return PatchStatus(patch.name, "applied")


def _lacking_packages(install: Install, payload: Payload) -> str:
    paths = (f"{VENDORED}/{package}" for package in sorted(payload.packages))
    return ", ".join(p for p in paths if install.read(f"{p}/__init__.py") is None)


def _already_in(install: Install, payloads: dict[str, Payload]) -> set[str]:
    """Name the patches that can be taken back out of the install, last one first."""
    names = set()
    peeled: Changes = {}
    for name, payload in reversed(payloads.items()):
        has_files = None not in map(install.read, payload.files)
        if not payload.diffs and not has_files:
            continue
        undo = [diff.reverse() for diff in reversed(payload.diffs)]
        if (without := _try_edits(undo, install, peeled)) is None:
            continue
        # In a file with similar blocks, a patch can fit both ways. Then only its
        # files show that it is there.
        unproven = payload.diffs and not (payload.files and has_files)
        if unproven and _try_edits(payload.diffs, install, peeled) is not None:
            continue
        peeled = without
        names.add(name)
    return names


def _try_edits(
    diffs: Iterable[FileDiff], install: Install, earlier: Changes
) -> Changes | None:
    changes = dict(earlier)
    try:
        for diff in diffs:
            _edit(diff, install, changes)
    except OverlayError:
        return None
    return changes


def _edit(diff: FileDiff, install: Install, changes: Changes) -> None:
    before = changes[diff.path] if diff.path in changes else install.read(diff.path)
    changes[diff.path] = apply_to_bytes(diff, before)


def _apply(name: str, payload: Payload, install: Install, changes: Changes) -> None:
    try:
        for diff in payload.diffs:
            _edit(diff, install, changes)
    except OverlayError as error:
        raise OverlayError(
            f"patch {name} does not apply to {install.package}: {error}. "
            "Install an unmodified, supported vLLM, or leave the patch out "
            f"with VLLM_OVERLAY_DISABLE={name}."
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
        if installed is None:
            changes[path] = data
        elif patch.state == "applied" and installed != data:
            raise OverlayError(
                f"patch {patch.name} ships {path}, but {install.package} already has "
                "another file of that name. Install an unmodified vLLM, or leave the "
                f"patch out with VLLM_OVERLAY_DISABLE={patch.name}."
            )
