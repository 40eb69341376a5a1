# SPDX-License-Identifier: Apache-2.0
"""The docs' two lists of all patches."""

import re

from vllm_overlay.commands import discovery
from vllm_overlay.core.output import format_table
from vllm_overlay.core.patch import load_patch
from vllm_overlay.core.series import Series
from vllm_overlay.harness.results import Row


def describe(rows: list[Row]) -> str:
    """The README's table: each patch, whom it is for, and its gain."""
    lines, links = [], []
    for name in Series.default().patch_files():
        if headline := getattr(discovery.module_of(name, "figures"), "headline", None):
            lines.append((f"[{name}]", *headline(rows)))
            links.append(f"[{name}]: docs/patches/{name}.md")
    table = format_table(("Patch", "Models", "GPUs", "Gain"), lines)
    return "\n".join([table, "", *links])


def requirements(_: list[Row]) -> str:
    """Each patch's subject, and the patches that it needs."""
    lines = []
    for name, file in Series.default().patch_files().items():
        patch = load_patch(file)
        subject = re.findall(r"^Subject: (?:\[.*?\] )?(.*(?:\n .*)*)", patch.text, re.M)
        words = " ".join(subject[0].split()) if subject else name
        line = f"- [`{name}`](patches/{name}.md): {words}."
        needed = ", ".join(f"`{each}`" for each in patch.requires)
        lines.append(f"{line} It requires {needed}." if needed else line)
    return "\n".join(lines)
