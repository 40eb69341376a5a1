# SPDX-License-Identifier: Apache-2.0
"""Version 2 of the calibration tables: for which M the fused block wins.

They have files of their own. An older release would refuse them under the old name, and
ranks may differ in them, because a first start writes them.
"""

import json
import re
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from vllm.model_executor.layers.fused_moe.dispatch.block.parts import MAX_TOKENS
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.model_executor.layers.fused_moe.dispatch.table import (
    UNUSABLE,
    parse_shape,
    report_unusable,
)
from vllm.overlay.files import write_file
from vllm.overlay.paths.moe_dispatch import moe_table_directories
from vllm.overlay.timing import are_possible

FORMAT_VERSION = 2
_LOCK_SECONDS = 30


@dataclass(frozen=True)
class Key:
    format: str
    shape: MoEShape
    expert_parallel_size: int


@dataclass(frozen=True)
class Entry:
    sizes: range
    measured_with: dict[str, str]

    def other_versions(self) -> str:
        """Those that it was measured with and that are not installed, in words."""
        installed = versions()
        return " and ".join(
            f"{name} {self.measured_with.get(name, 'unknown')}"
            for name in ("vllm", "triton")
            if self.measured_with.get(name) != installed[name]
        )


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("vllm", "torch", "triton")}


def table_path(directory: Path, device: str) -> Path:
    if directory.suffix == ".json" and not directory.is_dir():  # A table was named.
        directory = directory.parent
    name = re.sub(r"[^\w.-]+", "_", device)
    return directory / f"dispatch2-{name}.json"


def find(device: str, key: Key) -> Entry | None:
    """Look in the user's table, then in the shipped one."""
    for directory in moe_table_directories():
        path = table_path(directory, device)
        try:
            entries = _parse(_read(path, device), device)
        except UNUSABLE as error:
            report_unusable(path, error)
            # It may have said that stock wins here, so no other table counts.
            return None
        if key in entries:
            return entries[key]
    return None


def save(device: str, key: Key, sizes: range, speedups: dict[int, float]) -> Path:
    """Keep all else that the user's table holds. Raises one of `UNUSABLE`."""
    path = table_path(moe_table_directories()[0], device)
    if str(path).startswith("~"):
        raise OSError("there is no home directory")
    path.parent.mkdir(parents=True, exist_ok=True)
    entry = asdict(key) | {
        "block_m": {"min": sizes[0], "max": sizes[-1]} if sizes else None,
        "speedups": {str(m): round(each, 2) for m, each in speedups.items()},
        "measured_with": versions(),
    }
    with FileLock(f"{path.resolve()}.lock", _LOCK_SECONDS):
        table = _read(path, device)
        _parse(table, device)
        same = [each for each in table["entries"] if _key(each) == key]
        for each in same:
            each.update(entry)
        if not same:
            table["entries"].append(entry)
        write_file(path, f"{json.dumps(table, indent=2)}\n".encode())
    return path


def _read(path: Path, device: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {"version": FORMAT_VERSION, "device": device, "entries": []}


def _parse(table: Any, device: str) -> dict[Key, Entry]:
    if table["version"] != FORMAT_VERSION:
        raise ValueError(f"format version {table['version']} is not {FORMAT_VERSION}")
    if table["device"] != device:
        raise ValueError(f"it was measured on {table['device']}, not {device}")
    return {
        _key(each): Entry(_sizes(each["block_m"]), dict(each.get("measured_with", {})))
        for each in table["entries"]
        # An entry from an impossible timing is measured again.
        if are_possible(dict(each.get("speedups", {})).values())
    }


def _key(entry: Any) -> Key:
    return Key(entry["format"], parse_shape(entry), entry["expert_parallel_size"])


def _sizes(limits: Any) -> range:
    if limits is None:
        return range(0)
    low, high = limits["min"], limits["max"]
    if not (type(low) is type(high) is int and 1 <= low <= high):
        raise ValueError(f"{limits} is not 1 <= min <= max")
    return range(low, min(high, MAX_TOKENS) + 1)
