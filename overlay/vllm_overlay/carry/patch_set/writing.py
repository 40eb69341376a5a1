# SPDX-License-Identifier: Apache-2.0
"""Write patches and their files back into this project."""

import re
from collections.abc import Iterable, Iterator
from itertools import count, groupby
from pathlib import Path

from vllm_overlay.carry.patch_set.full_patch import (
    FullPatch,
    Releases,
    check_order,
    load_releases,
)
from vllm_overlay.carry.repository.git import Git
from vllm_overlay.carry.repository.transaction import write_files
from vllm_overlay.core.applier import Changes
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.patch import (
    SINCE,
    first_release,
    message_of,
    patch_name,
    trailers,
)
from vllm_overlay.core.series import Series, version_order
from vllm_overlay.core.text import encode, read_if_file, read_text


def require_writable(series: Series) -> None:
    if series.is_bundled:
        raise OverlayError(
            "this changes the patch set, and an installed copy must stay as it is. "
            "Run it from a clone of vllm-overlay, or install a newer one."
        )


def require_committed(series: Series, dropped: list[FullPatch]) -> None:
    """Refuse to remove modules whose latest contents are in no commit."""
    git = Git(series.overlay)
    paths = [path for entry in dropped for path in entry.ships]
    if not paths or not git.succeeds("rev-parse", "HEAD"):
        return
    if edited := git.paths("status", "--porcelain", "--no-renames", "--", *paths):
        raise OverlayError(
            f"upstream has taken the patch that ships {edited[0][3:]}, so it would be "
            "removed, but it has uncommitted changes. Commit them first."
        )


def changes_for(
    series: Series, old: dict[str, FullPatch], new: dict[str, FullPatch]
) -> Changes:
    """What turns one release's old patches into the new, by path below the project.

    The other releases keep their edits to upstream files, and share the new messages
    and modules. A patch that the newest release loses is removed from all.
    """
    release = series.release()
    removed = old.keys() - new.keys() if release == series.base_version() else set()
    before = load_releases(series) | {release: old}
    after = {
        other: {
            name: entry.with_message(new[name].header, new[name].ships)
            if name in new
            else entry
            for name, entry in entries.items()
            if name not in removed
        }
        for other, entries in before.items()
    }
    return changes_between(series, before, after | {release: new})


def save(
    series: Series, old: dict[str, FullPatch], new: dict[str, FullPatch]
) -> list[str]:
    check_order(new, series)
    return write_files(series.root, changes_for(series, old, new))


def changes_between(series: Series, old: Releases, new: Releases) -> Changes:
    """The same for the patches of all releases."""
    existing = series.file_names()
    name_files = _private_file_names if series.private else _file_names
    files = name_files(_order(list(existing), old, new), existing)
    changes: Changes = {}

    def modules(entry: FullPatch) -> Changes:
        ships = entry.ships.items()
        return {relative(series, series.overlay / path): data for path, data in ships}

    # An unchanged patch keeps its bytes, however an editor saved it.
    saved: dict[str, bytes] = {}
    for release, entries in old.items():
        for name, path in series.for_version(release).patch_files().items():
            if name in entries:
                changes[relative(series, path)] = None
                changes |= dict.fromkeys(modules(entries[name]))
                saved[entries[name].patch.text] = path.read_bytes()
    newest = next(iter(new))
    for name, file in files.items():
        for release, text in _copies(name, new):
            path = series.directory / ("" if release == newest else release) / file
            changes[relative(series, path)] = saved.get(text) or encode(text)
    for entries in new.values():
        for entry in entries.values():
            changes |= modules(entry)
    listed, order = series.directory / "series", list(files.values())
    implied = list(existing.values()) if listed.exists() else sorted(order)
    if order != implied:
        changes[relative(series, listed)] = listing(listed, order)
    return changes


def spare_unlisted(series: Series, names: Iterable[str], changes: Changes) -> None:
    """A patch that the series has commented out keeps its name and its modules."""
    added = set(names) - series.file_names().keys()
    for file in series.unlisted_files():
        if (name := patch_name(file.name)) in added:
            raise OverlayError(
                f"{file} is commented out in the series, but still has the name "
                f"{name}. Give the new patch another name, or remove that file."
            )
        for path in trailers(read_text(file), "Ships"):
            module = series.overlay / path
            data = read_if_file(module)
            if changes.get(relative(series, module), data) != data:
                raise OverlayError(
                    f"this would change {module}, which {file} ships. Remove that "
                    "patch and its files, or list it in the series again."
                )


def relative(series: Series, path: Path) -> str:
    return str(path.relative_to(series.root))


def merged_order(names: list[str], others: Iterable[str]) -> list[str]:
    """Add each of `others` that `names` lacks, after the one that it followed."""
    order, position = list(names), 0
    for name in others:
        if name not in order:
            order.insert(position, name)
        position = order.index(name) + 1
    return order


def _order(listed: list[str], old: Releases, new: Releases) -> list[str]:
    """The one series. Releases whose own order has changed decide it."""
    changed = [each for each in new if list(new[each]) != list(old.get(each, ()))]
    order: list[str] = []
    for release in changed:
        order = merged_order(order, new[release])
    gone = set().union(*old.values()) - set().union(*new.values())
    return merged_order(order, (name for name in listed if name not in gone))


def _copies(name: str, releases: Releases) -> Iterator[tuple[str, str]]:
    """The files of one patch: a text for each release where it differs from the last.

    A `Since:` trailer keeps a file from the older releases that lack the patch.
    """
    versions = list(releases)

    def text_for(release: str) -> str | None:
        entry = releases[release].get(name)
        return with_since(entry.patch.text, None) if entry else None

    for text, group in groupby(versions, text_for):
        if text is None:
            continue
        sharing = list(group)
        oldest = sharing[-1]
        if oldest == versions[-1]:
            # It may name the release that a rebase onto a still older one must skip.
            since = first_release(releases[oldest][name].patch.text)
            keep = since is not None and version_order(since) <= version_order(oldest)
            yield sharing[0], with_since(text, since if keep else None)
        else:
            has_older = name in releases[versions[versions.index(oldest) + 1]]
            yield sharing[0], with_since(text, None if has_older else oldest)


def with_since(text: str, release: str | None) -> str:
    """The patch file with this `Since:` trailer at the end of its message, or none."""
    message = message_of(text)
    end = re.search(r"\n+(---|-- )\n|\n*\Z", message)
    assert end
    message, rest = text[: end.start()], text[end.start() :]
    if release == first_release(text):
        return text
    message = SINCE.sub("", f"{message}\n").rstrip("\n")
    if release is not None:
        has_trailers = re.search(r"\n(Requires|Ships): .*\Z", message)
        message += ("\n" if has_trailers else "\n\n") + f"Since: {release}"
    return message + ("" if rest.startswith("\n") else "\n") + rest


def listing(file: Path, entries: list[str]) -> bytes:
    """The file with other entries. A comment stays above the entry that follows it."""
    lines = read_text(file).splitlines() if file.exists() else []
    heading: list[str] = []
    while lines and not lines[0].partition("#")[0].strip():
        heading.append(lines.pop(0))
    blocks: dict[str, list[str]] = {}
    pending: list[str] = []
    for line in lines:
        pending.append(line)
        if entry := line.partition("#")[0].strip():
            blocks[entry], pending = pending, []
    body = [line for entry in entries for line in blocks.get(entry, [entry])]
    return encode("".join(f"{line}\n" for line in (*heading, *body, *pending)))


def _file_names(names: list[str], existing: dict[str, str]) -> dict[str, str]:
    """Keep each patch's number while the numbers still rise."""
    files, last = {}, 0
    for name in names:
        number = re.match(r"\d+", existing.get(name, ""))
        last = max(last + 1, int(number[0]) if number else 0)
        files[name] = f"{last:04}-{name}.patch"
    return files


def _private_file_names(names: list[str], existing: dict[str, str]) -> dict[str, str]:
    """A user's files keep their names. New ones are numbered, to sort after them."""
    numbers = (re.match(r"\d{4}(?=-)", file) for file in existing.values())
    following = count(1 + max((int(each[0]) for each in numbers if each), default=0))
    return {
        name: existing.get(name) or f"{next(following):04}-{name}.patch"
        for name in names
    }
