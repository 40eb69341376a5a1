# SPDX-License-Identifier: Apache-2.0
"""The rows that every benchmark saves."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from vllm_overlay.output import write_atomically


@dataclass(frozen=True)
class Row:
    area: str
    case: dict[str, str | int]
    gpu: str | None
    stock_us: float
    overlay_us: float

    @property
    def speedup(self) -> float:
        return self.stock_us / self.overlay_us


def save(path: Path | None, rows: list[Row]) -> None:
    if path is None:
        return
    records = (
        asdict(row)
        | {"stock_us": round(row.stock_us, 2), "overlay_us": round(row.overlay_us, 2)}
        for row in rows
    )
    lines = ",\n".join(f"  {json.dumps(record)}" for record in records)
    write_atomically(path, f"[\n{lines}\n]\n".encode())


def load(path: Path) -> list[Row]:
    return [Row(**record) for record in json.loads(path.read_bytes())]
