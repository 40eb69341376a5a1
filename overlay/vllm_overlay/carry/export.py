# SPDX-License-Identifier: Apache-2.0
"""`export`: bring a checkout's commits back into `patches/` and `overlay/`."""

from pathlib import Path

from vllm_overlay.carry import mailbox as mail
from vllm_overlay.carry import store
from vllm_overlay.carry.checkout import Repository, open_checkout
from vllm_overlay.carry.entry import Entry, entry_from_commit, load_entries
from vllm_overlay.carry.git import Git
from vllm_overlay.carry.history import patch_commits
from vllm_overlay.errors import OverlayError
from vllm_overlay.series import Series


def export(
    checkout: Path | None, mailbox: Path | None, prune: bool, force: bool
) -> None:
    series = Series.default()
    if mailbox is not None:
        entries = load_entries(series)
        if checkout is not None:
            entries = _read(_repository(checkout).git, entries)
        for file in mail.write_mailbox(mailbox, list(entries.values())):
            print(file)
        return
    if checkout is None:
        raise OverlayError("give a checkout to export from, or --mailbox DIR.")

    store.require_writable(series)
    git, old = _repository(checkout).git, load_entries(series)
    new = _read(git, old)
    if not prune:
        new = _with_absent(new, old)
    if not force:
        _require_no_loss(git, series, old, new)
    written = store.save(series, old, new)
    for path in written:
        print("wrote" if (series.overlay.parent / path).exists() else "removed", path)
    if not written:
        print("Nothing changed.")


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


def _read(git: Git, old: dict[str, Entry]) -> dict[str, Entry]:
    entries = {}
    for name, commit in patch_commits(git, old).items():
        entry, known = entry_from_commit(git, commit, name), old.get(name)
        # Hunks that merely landed on other lines are no edit.
        same = known and known.header == entry.header and known.made(git, commit)
        entries[name] = known if known and same else entry
    return entries


def _with_absent(new: dict[str, Entry], old: dict[str, Entry]) -> dict[str, Entry]:
    """Keep each patch that the checkout lacks, after the one that it followed."""
    order, position = list(new), 0
    for name in old:
        if name not in new:
            print(f"Kept {name}, which the checkout lacks. --prune would remove it.")
            order.insert(position, name)
        position = order.index(name) + 1
    return {name: new.get(name) or old[name] for name in order}


def _require_no_loss(
    git: Git, series: Series, old: dict[str, Entry], new: dict[str, Entry]
) -> None:
    """Refuse to replace a file whose contents the checkout has never held."""
    for path, data in store.changes_for(series, old, new).items():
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
