# SPDX-License-Identifier: Apache-2.0
"""What the docs' tables and headline figures share."""

from collections.abc import Callable
from typing import NamedTuple

from vllm_overlay.core.output import format_table
from vllm_overlay.harness.results import Row, mean_speedup, select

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


def speedups(area: str, line: str, column: str, heading: str = "{}") -> Table:
    """For each run, the geometric means by two keys of the case."""

    def table(rows: list[Row]) -> str:
        def values(key: str) -> list[str | int]:
            return list(dict.fromkeys(row.case[key] for row in rows))

        def cell(case: dict[str, str | int]) -> str:
            own = select(rows, area, **case)
            return f"{mean_speedup(own):.2f}x" if own else ""

        lines = (
            (name, *(cell({line: name, column: each}) for each in values(column)))
            for name in values(line)
        )
        return format_table((line, *map(heading.format, values(column))), lines)

    return for_each_run(table, area)


def newest_run(rows: list[Row]) -> list[Row]:
    return next(iter(by_run(rows).values()))


def card(rows: list[Row]) -> str:
    """Such as "H100"."""
    return str(rows[0].gpu).split()[1]


def time_saved(rows: list[Row], digits: int) -> str:
    saved = [row.stock_us - row.overlay_us for row in rows]
    return f"{min(saved):.{digits}f} to {max(saved):.{digits}f} µs less"
