# SPDX-License-Identifier: Apache-2.0
"""`export`: bring a checkout's commits back into `patches/` and `overlay/`."""

from collections.abc import Iterator
from pathlib import Path

from vllm_overlay.carry.patch_set import mailbox as mail
from vllm_overlay.carry.patch_set import writing
from vllm_overlay.carry.patch_set.full_patch import (
    FullPatch,
    Releases,
    load_patches,
    load_releases,
    reuse,
)
from vllm_overlay.carry.patch_set.history import patch_commits
from vllm_overlay.carry.patch_set.matching import release_under
from vllm_overlay.carry.repository.checkout import Repository, open_checkout
from vllm_overlay.carry.repository.git import Git
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.series import Series


def export(
    checkout: Path | None, mailbox: Path | None, prune: bool, force: bool
) -> None:
    series = Series.default()
    if checkout is None:
        if mailbox is None:
            raise OverlayError("give a checkout to export from, or --mailbox DIR.")
        _write_mailbox(mailbox, load_patches(series))
        return
    if mailbox is None:
        writing.require_writable(series)
    source, releases = _repository(checkout), load_releases(series)
    commits = patch_commits(source.git, _every_patch(releases))
    release = release_under(source, next(iter(commits.values()), None), releases)
    series, old = series.for_version(release), releases[release]
    # This release's own version of a patch comes first, so that no edit is no change.
    known = [old, *releases.values()]
    new = {
        name: reuse(source.git, commit, name, (e[name] for e in known if name in e))
        for name, commit in commits.items()
    }
    if mailbox is not None:
        _write_mailbox(mailbox, new)
        return

    if not prune:
        new = _with_absent(new, old)
    if not force:
        _require_no_loss(source.git, series, old, new)
    print(f"The checkout is on vLLM {release}.")
    written = writing.save(series, old, new)
    for path in written:
        print("wrote" if (series.overlay.parent / path).exists() else "removed", path)
    if not written:
        print("Nothing changed.")
    for line in _left_to_do(releases, release, new):
        print(line)


def _write_mailbox(directory: Path, entries: dict[str, FullPatch]) -> None:
    for file in mail.write_mailbox(directory, list(entries.values())):
        print(file)


def _every_patch(releases: Releases) -> dict[str, FullPatch]:
    return {name: e for entries in releases.values() for name, e in entries.items()}


def _left_to_do(
    releases: Releases, release: str, new: dict[str, FullPatch]
) -> Iterator[str]:
    """Name the other releases whose version of a patch lacks what was exported."""
    old = releases[release]
    for name, entry in new.items():
        if name in old and _edits(old[name]) == _edits(entry):
            continue
        for other, entries in releases.items():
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


def _require_no_loss(
    git: Git, series: Series, old: dict[str, FullPatch], new: dict[str, FullPatch]
) -> None:
    """Refuse to replace a file whose contents the checkout has never held."""
    for path, data in writing.changes_for(series, old, new).items():
        file = series.overlay.parent / path
        if not path.startswith("overlay/") or not file.is_file():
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
