# SPDX-License-Identifier: Apache-2.0
"""What the docs' tables and headline figures share."""

from collections.abc import Callable
from typing import NamedTuple

from vllm_overlay.harness.results import Row, select

# Makes a table from all the saved rows.
Table = Callable[[list[Row]], str]


class Headline(NamedTuple):
    """A patch's row in the README."""

    models: str
    gpus: str
    gain: str


def by_run(rows: list[Row]) -> dict[str, list[Row]]:
    """The rows of each card and vLLM release, under a title."""
    runs: dict[str, list[Row]] = {}
    for row in rows:
        runs.setdefault(f"{row.gpu}, vLLM {row.details['vllm']}", []).append(row)
    return runs


def for_each_run(table: Table, *areas: str) -> Table:
    def tables(rows: list[Row]) -> str:
        runs = by_run([row for area in areas for row in select(rows, area)])
        return "\n\n".join(
            f"**{title}**\n\n{table(own)}" for title, own in runs.items()
        )

    return tables


def newest_run(rows: list[Row]) -> list[Row]:
    return next(iter(by_run(rows).values()))


def card(rows: list[Row]) -> str:
    """Such as "H100"."""
    return str(rows[0].gpu).split()[1]


def time_saved(rows: list[Row], digits: int) -> str:
    saved = [row.stock_us - row.overlay_us for row in rows]
    return f"{min(saved):.{digits}f} to {max(saved):.{digits}f} µs less"
