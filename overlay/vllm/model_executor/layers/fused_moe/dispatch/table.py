# SPDX-License-Identifier: Apache-2.0
"""Read the tables that `calibrate` writes: for which M each MoE kernel wins.

Version 1 has the GEMV and DeepGEMM. Version 2, in other files, has the fused block.
"""

import json
import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.overlay.paths.moe_dispatch import PATH, moe_table_directories
from vllm.overlay.timing import are_possible

# What reading a file that is no usable table can raise.
UNUSABLE = (OSError, ValueError, KeyError, TypeError, OverflowError)


@dataclass(frozen=True)
class Window:
    """The token counts M at which each kernel replaces stock, for one shape.

    The GEMV takes 1 <= M <= `captured` during CUDA graph capture, and 1 <= M <= `eager`
    otherwise. DeepGEMM takes the eager calls whose M is in `deepgemm`, above those.

    `eager` never exceeds `captured`. So vLLM's profile run, which is its largest call,
    reaches stock's kernels whenever a later call can, and reserves their workspace.
    """

    eager: int
    captured: int
    deepgemm: range = range(0)


@dataclass(frozen=True)
class BlockKey:
    format: str
    shape: MoEShape
    expert_parallel_size: int


@dataclass(frozen=True)
class BlockEntry:
    sizes: range
    measured_with: dict[str, str]

    def other_versions(self) -> str:
        """Those that it was measured with and that are not installed, in words."""
        return " and ".join(
            f"{name} {self.measured_with.get(name, 'unknown')}"
            for name in ("vllm", "triton")
            if self.measured_with.get(name) != metadata.version(name)
        )


def table_path(directory: Path, device: str, version: int = 1) -> Path:
    """The user may have named a table of version 1 itself."""
    if directory.suffix == ".json" and not directory.is_dir():
        if version == 1:
            return directory
        directory = directory.parent
    name = re.sub(r"[^\w.-]+", "_", device)
    return directory / f"dispatch{version if version > 1 else ''}-{name}.json"


def find_window(device: str, shape: MoEShape) -> Window | None:
    return _find(device, shape, 1, Window(eager=0, captured=0))


def find_block(device: str, key: BlockKey) -> BlockEntry | None:
    return _find(device, key, 2, None)


def _find(device: str, key: object, version: int, if_unusable: object) -> Any:
    """Look in the user's table, then in the shipped one."""
    for directory in moe_table_directories():
        if (entries := load_table(directory, device, version)) is None:
            # It may have said that stock wins here, so no other table counts.
            return if_unusable
        if key in entries:
            return entries[key]
    return None


@cache
def load_table(directory: Path, device: str, version: int = 1) -> dict[Any, Any] | None:
    """Read a device's table. A missing one is empty, and an unusable one is None."""
    path = table_path(directory, device, version)
    try:
        return parse_table(json.loads(path.read_bytes()), device, version)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except UNUSABLE as error:
        reason = f"it is damaged or foreign ({error!r}). Restore or remove it"
        PATH.report(f"cannot use the calibration table {path}", reason, warn=True)
        return None


def parse_table(table: Any, device: str, version: int = 1) -> dict[Any, Any]:
    if table["version"] != version:
        raise ValueError(f"format version {table['version']} is not {version}")
    if table["device"] != device:
        raise ValueError(f"it was measured on {table['device']}, not {device}")
    if version == 1:
        return {_parse_shape(each): _parse_window(each) for each in table["entries"]}
    return {
        BlockKey(each["format"], _parse_shape(each), each["expert_parallel_size"]): (
            BlockEntry(_sizes(each["block_m"], 0), dict(each.get("measured_with", {})))
        )
        for each in table["entries"]
        # An entry from an impossible timing is measured again.
        if are_possible(dict(each.get("speedups", {})).values())
    }


def _parse_shape(entry: Any) -> MoEShape:
    shape = MoEShape(**entry["shape"])
    if not all(size == int(size) > 0 for size in entry["shape"].values()):
        raise ValueError(f"the sizes in {entry['shape']} are not whole numbers above 0")
    return shape


def _parse_window(entry: Any) -> Window:
    eager, captured = entry["gemv_max_m"]["eager"], entry["gemv_max_m"]["captured"]
    if not (type(eager) is type(captured) is int and 0 <= eager <= captured):
        raise ValueError(f"{entry['gemv_max_m']} is not 0 <= eager <= captured")
    return Window(eager, captured, _sizes(entry.get("deepgemm_m"), captured))


def _sizes(limits: Any, above: int) -> range:
    if limits is None:
        return range(0)
    low, high = limits["min"], limits["max"]
    if not (type(low) is type(high) is int and above < low <= high):
        raise ValueError(f"{limits} is not {above} < min <= max")
    return range(low, high + 1)
