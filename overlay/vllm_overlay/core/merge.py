# SPDX-License-Identifier: Apache-2.0
"""Decide each patch's state and apply the series, all in memory."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from vllm_overlay.core import fitting
from vllm_overlay.core.applier import Changes, Modes, modes_after
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.install import Install
from vllm_overlay.core.patch import Patch, load_patch
from vllm_overlay.core.payload import VENDORED, Payload, payload_of
from vllm_overlay.core.private import PrivateSet, owners, patch_sets
from vllm_overlay.core.series import Series, in_words
from vllm_overlay.core.settings import Settings
from vllm_overlay.core.text import encode
from vllm_overlay.core.upstream import reversible, still_fits

State = Literal[
    "applied", "upstream", "disabled", "not-applicable", "conflicting", "blocked"
]
# A patch that does not fit, and one that requires such a patch.
LEFT_OUT: tuple[State, ...] = ("conflicting", "blocked")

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
    # Why vLLM may not start like this. Only `try_merge` returns such a merge.
    refusal: str | None = None

    def is_executable(self, path: str) -> bool:
        return self.modes.get(path, self.install.is_executable(path))

    def names(self, state: State) -> list[str]:
        return [patch.name for patch in self.patches if patch.state == state]

    def left_out(self) -> dict[str, State]:
        return {p.name: p.state for p in self.patches if p.state in LEFT_OUT}


def current_merge() -> Merge:
    """What `import vllm` would run in this environment, with the overlay on."""
    return merge(Series.default(), Install.find(), Settings.from_environment())


def merge(series: Series, install: Install, settings: Settings) -> Merge:
    merged = try_merge(series, install, settings)
    if merged.refusal:
        raise OverlayError(merged.refusal)
    return merged


def try_merge(series: Series, install: Install, settings: Settings) -> Merge:
    """Go on past the patches that do not fit, with the release that has the fewest."""
    version = install.version()
    if "all" in settings.disabled:
        return Merge(
            install, version, _all_disabled(series, version, settings), {}, None
        )
    sets = patch_sets(series, settings.patch_sets)
    owner = owners(sets)
    if unknown := set(settings.disabled) - set(owner):
        raise OverlayError(
            f"VLLM_OVERLAY_DISABLE names {', '.join(sorted(unknown))}, which is not "
            f"a patch. Choose from {', '.join(owner)} or all."
        )
    tries, candidates = [], series.candidates(version)
    for release in candidates:
        selected = [
            each.for_version(
                version
                if release == candidates[0] or version in each.releases()
                else release
            )
            for each in sets
        ]
        tries.append(_merge_sets(selected, install, settings))
        if not tries[-1].left_out():
            break
    best = min(
        tries,
        key=lambda each: sum(not owner[n].private for n in each.names("conflicting")),
    )
    return replace(best, refusal=_refusal(best, owner, series.releases(), settings))


def _merge_sets(sets: list[Series], install: Install, settings: Settings) -> Merge:
    version, owner, statuses = install.version(), owners(sets), _upstreamed(sets)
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
        try:
            if status.state == "applied":
                changes |= _applied(name, payloads[name], owner[name], install, changes)
                hasher.update(encode(f"\0{name}\0{patches[name].text}"))
            elif status.state == "blocked":
                failed = [
                    payloads[n] for n, s in statuses.items() if s.state in LEFT_OUT
                ]
                fitting.edits_of(_apart_from(payloads[name], failed), install, changes)
        except fitting.Misfit as error:
            status = PatchStatus(name, "conflicting", str(error))
        statuses[name] = status
        if status.state in LEFT_OUT:  # The manifest names it.
            hasher.update(encode(f"\0{name}\0{status.state}"))
        if status.state != "applied" and name in payloads:
            kept = _still_shipped(status, payloads[name], changes)
            changes |= fitting.new_files(
                name, kept, owner[name], install, changes, strictly=False
            )

    for file, data in sorted(changes.items()):
        hasher.update(encode(f"\0{file}\0") + hashlib.sha256(data or b"").digest())
    digest = hasher.hexdigest()[:16] if changes else None
    applied = [name for name, status in statuses.items() if status.state == "applied"]
    diffs = (diff for name in applied for diff in payloads[name].diffs)
    modes = modes_after(diffs, install.is_executable)
    return Merge(install, version, tuple(statuses.values()), changes, digest, modes)


def _applied(
    name: str, payload: Payload, series: Series, install: Install, changes: Changes
) -> Changes:
    own = fitting.edits_of(payload, install, changes)
    own |= fitting.new_files(
        name, payload, series, install, changes | own, strictly=True
    )
    fitting.check_places(own, install, changes)
    return own


def _still_shipped(status: PatchStatus, payload: Payload, changes: Changes) -> Payload:
    """Of a patch that is not applied."""
    if status.state == "upstream":
        return payload
    if f"{fitting.DECLARATIONS}__init__.py" in changes:
        return fitting.declarations(payload)
    return replace(payload, files={})


def _apart_from(payload: Payload, others: list[Payload]) -> Payload:
    """Its edits that cannot depend on the lines of these patches."""
    theirs = {path for each in others for path in each.files}
    theirs |= {path for each in others for diff in each.diffs for path in diff.paths}
    own = (diff for diff in payload.diffs if theirs.isdisjoint(diff.paths))
    return replace(payload, diffs=tuple(own))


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


def _refusal(
    merged: Merge, owner: dict[str, Series], releases: list[str], settings: Settings
) -> str | None:
    version = merged.vllm_version
    is_supported = version.partition("+")[0] in releases
    if not (is_supported or settings.allow_untested):
        return (
            f"the patches are for vLLM {in_words(releases)}, but {version} is "
            f"installed. Install vllm=={releases[0]}, or set "
            "VLLM_OVERLAY_ALLOW_UNTESTED=1 to try them anyway, or "
            "VLLM_OVERLAY_DISABLE=all to run stock."
        )
    misfits = [patch for patch in merged.patches if patch.state == "conflicting"]
    if settings.allow_partial and not is_supported:
        misfits = [patch for patch in misfits if owner[patch.name].private]
    if not misfits:
        return None
    if owner[misfits[0].name].private:
        fix = "Move it to this release with `vllm-overlay rebase`"
    elif is_supported:
        fix = "Install an unmodified, supported vLLM"
    else:
        fix = "Set VLLM_OVERLAY_ALLOW_UNTESTED=partial to run with the patches that fit"
    causes = "\n".join(
        f"patch {each.name} does not apply to {merged.install.package}: {each.reason}."
        for each in misfits
    )
    names = ",".join([*settings.disabled, *(each.name for each in misfits)])
    which = "these patches" if misfits[1:] else "the patch"
    return f"{causes} {fix}, or leave {which} out with VLLM_OVERLAY_DISABLE={names}."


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
    for name in patch.requires:
        if (state := earlier[name].state) in LEFT_OUT:
            return PatchStatus(
                patch.name, "blocked", f"requires {name}, which is {state}"
            )
    note = f"without {', '.join(patch.left_out)}" if patch.left_out else ""
    return PatchStatus(patch.name, "applied", note)


def _lacking_packages(install: Install, payload: Payload) -> str:
    paths = (f"{VENDORED}/{package}" for package in sorted(payload.packages))
    return ", ".join(p for p in paths if install.read(f"{p}/__init__.py") is None)
