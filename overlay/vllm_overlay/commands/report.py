# SPDX-License-Identifier: Apache-2.0
"""Rewrite the docs' tables and plots, and `explain`'s gains, from `docs/results/`.

python -m vllm_overlay.commands.report
"""

import re
from dataclasses import replace
from pathlib import Path

from vllm_overlay.commands import discovery, headline
from vllm_overlay.core.errors import OverlayError, report_errors
from vllm_overlay.core.output import write_atomically
from vllm_overlay.core.series import Series, version_order
from vllm_overlay.harness import gains, results
from vllm_overlay.harness.tables import Table

_PROJECT = Series.default().overlay.parent
_REGION = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_FIGURES = discovery.modules("figures")
TABLES: dict[str, Table] = {
    "headline": headline.describe,
    "patches": headline.requirements,
    **{k: v for each in _FIGURES for k, v in getattr(each, "TABLES", {}).items()},
}
PAGES = tuple(
    str(page.relative_to(_PROJECT))
    for page in sorted([*_PROJECT.glob("README.md"), *_PROJECT.glob("docs/**/*.md")])
    if _REGION.search(page.read_text())
)


def recorded(root: Path) -> list[results.Row]:
    """The saved rows, newest vLLM first. A file's name ends in the vLLM version."""

    def version(file: Path) -> str:
        named = re.search(r"-(\d+\.\d[\w.]*)$", file.stem)
        return named[1] if named else Series.default().base_version()

    files = (root / "docs/results").glob("*.json")
    return [
        replace(row, details=row.details | {"vllm": version(file)})
        for file in sorted(
            files, key=lambda f: (version_order(version(f)), f), reverse=True
        )
        for row in results.load(file)
    ]


def render(page: str, root: Path) -> str:
    """Return the page with each marked table made anew."""
    rows = recorded(root)

    def table(region: re.Match[str]) -> str:
        if region[2] not in TABLES:
            raise OverlayError(
                f"{page} marks the table {region[2]}, which no suite's figures.py has. "
                f"Add it there, or choose from {', '.join(TABLES)}."
            )
        return f"{region[1]}{TABLES[region[2]](rows)}\n{region[3]}"

    return _REGION.sub(table, (root / page).read_text())


def measured_gains(rows: list[results.Row]) -> bytes:
    makers = (
        each for suite in _FIGURES for each in getattr(suite, "GAINS", {}).items()
    )
    return gains.render({name: make(rows) for name, make in makers})


def main() -> None:
    rows = recorded(_PROJECT)
    files = {page: render(page, _PROJECT).encode() for page in PAGES}
    files[str(gains.FILE)] = measured_gains(rows)
    for suite in _FIGURES:
        files |= {
            path: draw(rows) for path, draw in getattr(suite, "PLOTS", {}).items()
        }
    for path, data in files.items():
        write_atomically(_PROJECT / path, data)


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
