# SPDX-License-Identifier: Apache-2.0
"""Add a vLLM release to a patch set, and keep each mention of them in step."""

import re
from collections.abc import Sequence
from pathlib import Path

from vllm_overlay.carry.patch_set.full_patch import FullPatch, load_releases
from vllm_overlay.carry.patch_set.writing import (
    changes_between,
    listing,
    relative,
    require_committed,
)
from vllm_overlay.core.applier import Changes
from vllm_overlay.core.series import Series, in_words, version_order
from vllm_overlay.core.text import decode, encode

_PACKAGE = "overlay/vllm_overlay/__init__.py"
# What the docs put around the list of releases, and before the newest or the oldest.
_ALL = re.compile(r"(?<=<!-- releases -->).*?(?=<!-- end releases -->)")
_NEWEST = re.compile(r"(vllm==|vllm-openai:v)\d[\w.]*\w")
_OLDEST = re.compile(r"(test\.sh --vllm )\d[\w.]*\w")


def with_release(
    series: Series, version: str, new: dict[str, FullPatch], taken: Sequence[str] = ()
) -> Changes:
    """Make `new` this set's patches for a release, and keep the other releases.

    `taken` names the patches that this release has upstream.
    """
    releases = load_releases(series)
    # Modules are shared, so the other releases get the edited and the added ones.
    result = {
        release: {
            name: entry.with_message(entry.header, entry.ships | new[name].ships)
            if name in new
            else entry
            for name, entry in entries.items()
        }
        for release, entries in releases.items()
    } | {version: new}
    order = sorted(result, key=version_order, reverse=True)
    old = releases[series.release()]
    gone = [old[name] for name in taken if not any(name in e for e in result.values())]
    require_committed(series, gone)
    changes = changes_between(series, releases, {each: result[each] for each in order})
    return changes | changes_for(series, order, [*taken] if version == order[0] else [])


def changes_for(series: Series, releases: list[str], taken: list[str]) -> Changes:
    """Record the releases, newest first, and the patches that upstream has taken."""
    root = series.root
    lists = {
        "base-version": releases[:1],
        "older-releases": releases[1:],
        "upstreamed": list(dict.fromkeys([*series.former_patches(), *taken])),
    }
    changes: Changes = {
        relative(series, series.directory / name): listing(
            series.directory / name, lines
        )
        for name, lines in lists.items()
        if lines
    }
    if series.private:
        return changes
    if releases != series.releases():
        changes[_PACKAGE] = _with_next_version((root / _PACKAGE).read_bytes())
    return changes | rendered_pages(root, releases)


def rendered_pages(root: Path, releases: list[str]) -> Changes:
    """Each page of the docs as it reads with these releases."""
    pages: Changes = {}
    for page in (*root.glob("*.md"), *root.glob("docs/**/*.md")):
        text = _ALL.sub(in_words(releases), decode(page.read_bytes()))
        text = _NEWEST.sub(rf"\g<1>{releases[0]}", text)
        text = _OLDEST.sub(rf"\g<1>{releases[-1]}", text)
        pages[str(page.relative_to(root))] = encode(text)
    return pages


def _with_next_version(module: bytes) -> bytes:
    """pip upgrades a package only when its version has changed."""
    return re.sub(
        rb'(__version__ = "\d+)\.(\d+)[^"]*',
        lambda old: b"%s.%d.0" % (old[1], int(old[2]) + 1),
        module,
    )
