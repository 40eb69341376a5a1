# SPDX-License-Identifier: Apache-2.0
"""The rows that every benchmark saves."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from vllm_overlay.errors import OverlayError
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


def check_writable(path: Path | None) -> None:
    """Fail now, not after minutes of measuring."""
    if path is None:
        return
    target = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
        raise OverlayError(
            f"cannot write {path}. Give --json a file in a writable directory."
        )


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
