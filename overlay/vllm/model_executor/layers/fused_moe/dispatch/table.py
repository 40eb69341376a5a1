# SPDX-License-Identifier: Apache-2.0
"""Calibration tables: on each device and shape, for which M each path wins."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.overlay.paths.moe_dispatch import PATH, moe_table_directories

FORMAT_VERSION = 1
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


def table_path(directory: Path, device: str) -> Path:
    """The user may have named the table itself."""
    if directory.suffix == ".json" and not directory.is_dir():
        return directory
    name = re.sub(r"[^\w.-]+", "_", device)
    return directory / f"dispatch-{name}.json"


def find_window(device: str, shape: MoEShape) -> Window | None:
    """Look in the user's table, then in the shipped one."""
    for directory in moe_table_directories():
        windows = load_table(directory, device)
        if windows is None:
            # It may have said that stock wins here, so no other table counts.
            return Window(eager=0, captured=0)
        if shape in windows:
            return windows[shape]
    return None


@cache
def load_table(directory: Path, device: str) -> dict[MoEShape, Window] | None:
    """Read a device's table. A missing one is empty, and an unusable one is None."""
    path = table_path(directory, device)
    try:
        return parse_table(json.loads(path.read_bytes()), device)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except UNUSABLE as error:
        report_unusable(path, error)
        return None


def report_unusable(path: Path, error: Exception) -> None:
    reason = f"it is damaged or foreign ({error!r}). Restore or remove it"
    PATH.log(f"Cannot use the MoE calibration table {path}", reason, warn=True)


def parse_table(table: Any, device: str) -> dict[MoEShape, Window]:
    if table["version"] != FORMAT_VERSION:
        raise ValueError(f"format version {table['version']} is not {FORMAT_VERSION}")
    if table["device"] != device:
        raise ValueError(f"it was measured on {table['device']}, not {device}")
    return {parse_shape(entry): _parse_window(entry) for entry in table["entries"]}


def window_fields(window: Window) -> dict[str, Any]:
    """A window as the fields of a table's entry."""
    sizes = window.deepgemm
    return {
        "gemv_max_m": {"eager": window.eager, "captured": window.captured},
        "deepgemm_m": {"min": sizes[0], "max": sizes[-1]} if sizes else None,
    }


def parse_shape(entry: Any) -> MoEShape:
    shape = MoEShape(**entry["shape"])
    if not all(size == int(size) > 0 for size in entry["shape"].values()):
        raise ValueError(f"the sizes in {entry['shape']} are not whole numbers above 0")
    return shape


def _parse_window(entry: Any) -> Window:
    eager, captured = entry["gemv_max_m"]["eager"], entry["gemv_max_m"]["captured"]
    if not (type(eager) is type(captured) is int and 0 <= eager <= captured):
        raise ValueError(f"{entry['gemv_max_m']} is not 0 <= eager <= captured")
    if (sizes := entry.get("deepgemm_m")) is None:
        return Window(eager, captured)
    low, high = sizes["min"], sizes["max"]
    if not (type(low) is type(high) is int and captured < low <= high):
        raise ValueError(f"{sizes} is not captured < min <= max")
    return Window(eager, captured, range(low, high + 1))
