# SPDX-License-Identifier: Apache-2.0
"""The rows that every benchmark saves."""

import json
import statistics
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import locked, write_atomically
from vllm_overlay.core.text import read_text


@dataclass(frozen=True)
class Row:
    area: str
    case: dict[str, Any]
    gpu: str | None
    stock_us: float
    overlay_us: float
    # What an area measures besides the two times.
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def speedup(self) -> float:
        return self.stock_us / self.overlay_us


def select(rows: list[Row], area: str, /, **case: object) -> list[Row]:
    return [
        row for row in rows if row.area == area and case.items() <= row.case.items()
    ]


def mean_speedup(rows: list[Row]) -> float:
    return statistics.geometric_mean(row.speedup for row in rows)


def pair(stock_us: float, overlay_us: float, digits: int = 1) -> str:
    return f"{stock_us:.{digits}f} → {overlay_us:.{digits}f}"


def save(path: Path | None, rows: list[Row]) -> None:
    """These replace the file's rows of the same areas. The others stay."""
    if path is None:
        return
    with locked(path.resolve().parent) if _is_kept(path) else nullcontext():
        areas = {row.area for row in rows}
        others = [row for row in saved_in(path) if row.area not in areas]
        lines = ",\n".join(f"  {json.dumps(_record(row))}" for row in others + rows)
        write_atomically(path, f"[\n{lines}\n]\n".encode())


def saved_in(path: Path | None) -> list[Row]:
    """What a benchmark finds in the file that it is to write."""
    return load(path) if path and path.is_file() and _is_kept(path) else []


def _is_kept(path: Path) -> bool:
    """Not a stream such as /dev/stdout, even if that leads to a file."""
    return path.parent not in (Path("/dev"), Path("/dev/fd"))


def load(path: Path) -> list[Row]:
    text = read_text(path)
    try:
        records = json.loads(text.strip() or "[]")
        if not isinstance(records, list):
            raise TypeError("it is not a list")
        rows = [Row(**record) for record in records]
        for row in rows:
            if not (isinstance(row.case, dict) and isinstance(row.details, dict)):
                raise TypeError("`case` and `details` must be objects")
            _record(row)
    except (ValueError, TypeError) as error:
        raise OverlayError(
            f"{path} does not hold a benchmark's rows ({error}). Move it away, or name "
            "another file."
        ) from None
    return rows


def _record(row: Row) -> dict[str, Any]:
    record = asdict(row)
    record.update(stock_us=round(row.stock_us, 2), overlay_us=round(row.overlay_us, 2))
    if not row.details:
        del record["details"]
    return record


def with_floor(row: Row) -> str:
    """Both times, and the floor in brackets."""
    return f"{pair(row.stock_us, row.overlay_us)} ({row.details['floor_us']:.0f})"
