# SPDX-License-Identifier: Apache-2.0
"""`export`: bring a checkout's commits back into `patches/` and `overlay/`."""

from collections.abc import Iterator
from pathlib import Path

from vllm_overlay.carry.patch_set import mailbox as mail
from vllm_overlay.carry.patch_set import versions, writing
from vllm_overlay.carry.patch_set.full_patch import (
    FullPatch,
    Releases,
    check_order,
    load_patches,
    reuse,
)
from vllm_overlay.carry.patch_set.history import patch_commits
from vllm_overlay.carry.patch_set.matching import release_under
from vllm_overlay.carry.patch_set.stack import (
    assign,
    load_stack,
    load_stacks,
    open_sets,
)
from vllm_overlay.carry.patch_set.synced import Synced
from vllm_overlay.carry.repository.checkout import Repository, open_checkout
from vllm_overlay.carry.repository.git import Git
from vllm_overlay.carry.repository.transaction import editing, write_files
from vllm_overlay.core.applier import Changes
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.series import Series


def export(
    checkout: Path | None, mailbox: Path | None, prune: bool, force: bool
) -> None:
    sets = open_sets(Series.default())
    with editing(*(each.root for each in sets)):
        _export(sets, checkout, mailbox, prune, force)


def _export(
    sets: list[Series],
    checkout: Path | None,
    mailbox: Path | None,
    prune: bool,
    force: bool,
) -> None:
    if checkout is None:
        if mailbox is None:
            raise OverlayError("give a checkout to export from, or --mailbox DIR.")
        _write_mailbox(mailbox, load_stack(sets, sets[0].base_version()))
        return
    if mailbox is None and len(sets) == 1:
        writing.require_writable(sets[0])
    source, releases = _repository(checkout), load_stacks(sets)
    commits = patch_commits(source.git, _every_patch(releases))
    release = release_under(source, next(iter(commits.values()), None), releases)
    sets, old = [each.for_version(release) for each in sets], releases[release]
    owner = assign(commits, sets)
    # This release's own version of a patch comes first, so that no edit is no change.
    known = [old, *releases.values()]
    new = {
        name: reuse(
            source.git,
            commit,
            name,
            (entries[name] for entries in known if name in entries),
            owner[name].private,
        )
        for name, commit in commits.items()
    }
    if mailbox is not None:
        _write_mailbox(mailbox, new)
        return

    if not prune:
        new = _with_absent(new, old)
    check_order(new, sets[0], (name for each in sets for name in each.upstreamed()))
    owner = assign(new, sets) | owner
    plans = {
        each: _changes(each, release, old, {n: new[n] for n in new if owner[n] is each})
        for each in sets
    }
    synced = Synced(source)
    if not force:
        for each, changes in plans.items():
            _require_no_lost_modules(source.git, each, changes)
        _require_no_lost_patches(synced, source, old, new)
        for each, changes in plans.items():
            writing.spare_unlisted(each, (n for n in new if owner[n] is each), changes)
    print(f"The checkout is on vLLM {release}.")
    _write(plans)
    in_step = [n for n in old | new if n in commits or n not in new]
    synced.record(old, in_step, order=False)  # So that a revert to them is known.
    synced.record(new, in_step, order=True)
    after = load_stacks(sets) if any(plans.values()) else releases
    for line in _left_to_do(releases, after, release, new):
        print(line)


def _changes(
    series: Series, release: str, old: dict[str, FullPatch], new: dict[str, FullPatch]
) -> Changes:
    """What makes `new` one set's patches. `old` has those of all sets."""
    own = load_patches(series)
    # A patch that requires one which this release lacks was never in the checkout.
    order = writing.merged_order(
        list(new), (n for n in own if n in new or n not in old)
    )
    new = {name: new.get(name) or own[name] for name in order}
    if list(new.items()) == list(own.items()):
        return {}
    writing.require_writable(series)
    if series.release() == release:
        return writing.changes_for(series, own, new)
    return versions.with_release(series, release, new)


def _write(plans: dict[Series, Changes]) -> None:
    written = False
    for series, changes in plans.items():
        for path in write_files(series.root, changes):
            shown = series.root / path if series.private else path
            print("removed" if changes[path] is None else "wrote", shown)
            written = True
    if not written:
        print("Nothing changed.")


def _write_mailbox(directory: Path, entries: dict[str, FullPatch]) -> None:
    for file in mail.write_mailbox(directory, list(entries.values())):
        print(file)


def _every_patch(releases: Releases) -> dict[str, FullPatch]:
    return {name: e for entries in releases.values() for name, e in entries.items()}


def _left_to_do(
    before: Releases, after: Releases, release: str, new: dict[str, FullPatch]
) -> Iterator[str]:
    """Name the other releases whose version of a patch lacks what was exported."""
    old = before[release]
    for name, entry in new.items():
        if name in old and _edits(old[name]) == _edits(entry):
            continue
        for other, entries in after.items():
            if other == release:
                continue
            if name not in entries:
                yield (
                    f"vLLM {other} does not get {name}. To offer it there, apply the "
                    f"patches to a checkout of {other}, add the commit, and export."
                )
            elif _edits(entries[name]) != _edits(entry):
                yield (
                    f"{name} for vLLM {other} is unchanged. If it needs the same edit, "
                    f"make it in a checkout of {other}, and export that."
                )


def _edits(entry: FullPatch) -> list[tuple[str, str, str]]:
    """The lines that a patch adds and removes, whatever is around them."""
    return [
        (diff.path, tag, text)
        for diff in entry.patch.diffs
        for hunk in diff.hunks
        for tag, text in hunk.lines
        if tag != " "
    ]


def _repository(checkout: Path) -> Repository:
    source = open_checkout(checkout)
    if not isinstance(source, Repository):
        raise OverlayError(
            f"{checkout} is not a git repository, so it has no commits to export. "
            "Apply the patches to a git checkout, and edit there."
        )
    source.require_clean()
    for path in source.git.paths("ls-files", "--others", "--exclude-standard", "vllm"):
        print(f"Left out {path}: it is untracked.")
    return source


def _with_absent(
    new: dict[str, FullPatch], old: dict[str, FullPatch]
) -> dict[str, FullPatch]:
    """Keep each patch that the checkout lacks, after the one that it followed."""
    for name in (name for name in old if name not in new):
        print(f"Kept {name}, which the checkout lacks. --prune would remove it.")
    order = writing.merged_order(list(new), old)
    return {name: new.get(name) or old[name] for name in order}


def _require_no_lost_patches(
    synced: Synced,
    source: Repository,
    old: dict[str, FullPatch],
    new: dict[str, FullPatch],
) -> None:
    for name in old | new:
        if old.get(name) != new.get(name) and synced.has_moved_on(name, old.get(name)):
            raise OverlayError(
                f"the patch {name} has been {'changed' if name in old else 'removed'} "
                f"since {source.root} got it, and export would undo that. Make the "
                "same change in the checkout, or pass --force."
            )
    if synced.was_reordered(old, new):
        raise OverlayError(
            f"the series has been reordered since {source.root} got it, and export "
            "would undo that. Reorder the commits too, or pass --force."
        )


def _require_no_lost_modules(git: Git, series: Series, changes: Changes) -> None:
    """Refuse to replace a file whose contents the checkout has never held."""
    for path, data in changes.items():
        file = series.root / path
        if not file.is_relative_to(series.overlay / "vllm") or not file.is_file():
            continue
        current = file.read_bytes()
        if current == data:
            continue
        blob = git.text("hash-object", "--stdin", stdin=current)
        if not git.succeeds("cat-file", "-e", blob):
            raise OverlayError(
                f"{file} has changes that {git.root} never had, and export would "
                "overwrite them. Bring them into the checkout, or pass --force."
            )
