# SPDX-License-Identifier: Apache-2.0
"""Keep each mention of the supported vLLM releases in step with the patch set."""

import re
from pathlib import Path

from vllm_overlay.carry.patch_set.writing import listing
from vllm_overlay.core.merge import Changes
from vllm_overlay.core.series import Series, in_words
from vllm_overlay.core.text import decode, encode

_PACKAGE = "overlay/vllm_overlay/__init__.py"
# What the docs put around the list of releases, and before the newest or the oldest.
_ALL = re.compile(r"(?<=<!-- releases -->).*?(?=<!-- end releases -->)")
_NEWEST = re.compile(r"(vllm==|vllm-openai:v)\d[\w.]*\w")
_OLDEST = re.compile(r"(test\.sh --vllm )\d[\w.]*\w")


def changes_for(series: Series, releases: list[str], taken: list[str]) -> Changes:
    """Record the releases, newest first, and the patches that upstream has taken."""
    root = series.overlay.parent
    lists = {
        "base-version": releases[:1],
        "older-releases": releases[1:],
        "upstreamed": list(dict.fromkeys([*series.former_patches(), *taken])),
    }
    changes: Changes = {
        f"patches/{name}": listing(series.directory / name, lines)
        for name, lines in lists.items()
        if lines
    }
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
