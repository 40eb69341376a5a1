# SPDX-License-Identifier: Apache-2.0
"""The overlay's patch set and the private ones, taken together as one series."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from vllm_overlay.carry.patch_set.full_patch import (
    FullPatch,
    Releases,
    check_order,
    load_patches,
)
from vllm_overlay.carry.repository.journal import Journal
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.private import owners, patch_sets
from vllm_overlay.core.series import Series
from vllm_overlay.core.settings import private_directories


def open_sets(series: Series, private: Sequence[Path] | None = None) -> list[Series]:
    """The sets in order, with whatever a killed command left in them undone."""
    if private is None:
        private = private_directories()
    for root in (series.root, *private):
        Journal(root).recover()
    return patch_sets(series, private)


def load_stack(sets: Iterable[Series], release: str) -> dict[str, FullPatch]:
    """All patches for a release, less those that require a patch which it lacks."""
    entries: dict[str, FullPatch] = {}
    lacking: set[str] = set()
    upstreamed: set[str] = set()
    for each in (each.for_version(release) for each in sets):
        own = load_patches(each)
        lacking |= set(each.patches()) - set(own)
        upstreamed.update(each.upstreamed())
        for name, entry in own.items():
            if lacking & set(entry.patch.requires):
                lacking.add(name)
            else:
                entries[name] = entry
        check_order(entries, each, upstreamed)
    return entries


def load_stacks(sets: list[Series]) -> Releases:
    return {release: load_stack(sets, release) for release in sets[0].releases()}


def assign(names: Iterable[str], sets: Sequence[Series]) -> dict[str, Series]:
    """Each patch's set. A new patch joins that of the patch before it."""
    known, current = owners(sets), sets[0]
    assigned = {}
    for name in names:
        owner = known.get(name, current)
        if sets.index(owner) < sets.index(current):
            raise OverlayError(
                f"the commit of {name} comes after a patch of {current.directory}, "
                "which is applied later. Reorder the commits with `git rebase -i`."
            )
        assigned[name] = current = owner
    return assigned
