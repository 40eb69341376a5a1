# SPDX-License-Identifier: Apache-2.0
"""The docs' links lead somewhere, and each patch has its page and its suite."""

import re

import pytest

from tests.sandbox import PATCHES, ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SECTIONS = ["What it does", "Where it runs", "Gain", "Settings", "How it was verified"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\(([^):]*)\)|^\[.*\]: (\S+)", page.read_text(), re.MULTILINE)
    for link in map("".join, links):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@pytest.mark.parametrize("name", [patch.name for patch in PATCHES])
def test_each_patch_has_a_page_in_the_usual_order_and_a_check(name):
    text = (ROOT / f"docs/patches/{name}.md").read_text()
    assert re.findall(r"^## (.*)", text, re.MULTILINE) == SECTIONS
    suite = ROOT / "overlay/vllm_overlay/suites" / name.replace("-", "_")
    assert (suite / "check.py").exists()
