# SPDX-License-Identifier: Apache-2.0
"""Write patches and their files back into this project."""

import re
from pathlib import Path

from vllm_overlay.carry.entry import Entry, check_order
from vllm_overlay.carry.git import Git
from vllm_overlay.carry.transaction import write_files
from vllm_overlay.errors import OverlayError
from vllm_overlay.merge import Changes
from vllm_overlay.series import Series
from vllm_overlay.text import encode, read_text


def require_writable(series: Series) -> None:
    if series.is_bundled:
        raise OverlayError(
            "this changes the patch set, and an installed copy must stay as it is. "
            "Run it from a clone of vllm-overlay."
        )


def require_committed(series: Series, dropped: list[Entry]) -> None:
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
    series: Series, old: dict[str, Entry], new: dict[str, Entry]
) -> Changes:
    """What turns the old patch set into the new, by path below the project."""
    existing = series.patch_files()
    files = _file_names(list(new), existing)
    changes: Changes = {f"patches/{file.name}": None for file in existing.values()}
    changes |= {f"overlay/{path}": None for each in old.values() for path in each.ships}
    for name, entry in new.items():
        # An unchanged patch keeps its bytes, however an editor saved it.
        same = name in old and old[name].patch.text == entry.patch.text
        text = existing[name].read_bytes() if same else encode(entry.patch.text)
        changes[f"patches/{files[name]}"] = text
        changes |= {f"overlay/{path}": data for path, data in entry.ships.items()}
    if list(files.values()) != [file.name for file in existing.values()]:
        changes["patches/series"] = listing(
            series.directory / "series", [*files.values()]
        )
    return changes


def save(series: Series, old: dict[str, Entry], new: dict[str, Entry]) -> list[str]:
    check_order(new, series)
    return write_files(series.overlay.parent, changes_for(series, old, new))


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


def _file_names(names: list[str], existing: dict[str, Path]) -> dict[str, str]:
    """Keep each patch's number while the numbers still rise."""
    files, last = {}, 0
    for name in names:
        number = re.match(r"\d+", existing[name].name) if name in existing else None
        last = max(last + 1, int(number[0]) if number else 0)
        files[name] = f"{last:04}-{name}.patch"
    return files
