# SPDX-License-Identifier: Apache-2.0
"""Calibration tables: on each device and shape, up to which M the GEMV wins."""

import json
import re
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape

logger = init_logger(__name__)

FORMAT_VERSION = 1
# Beside vLLM's tile configs: its setup.py packages that directory's JSON files.
SHIPPED_TABLES = Path(__file__).parent.with_name("configs")


@dataclass(frozen=True)
class Window:
    """The GEMV runs for 1 <= M <= the bound of the mode that the call is in.

    A window has no holes, and `eager` never exceeds `captured`. vLLM's profile run
    and its eager warm-up before each capture therefore reach stock's kernels
    whenever a later call can, and reserve their workspace in time.
    """

    eager: int
    captured: int


def table_path(directory: Path, device: str) -> Path:
    name = re.sub(r"[^\w.-]+", "_", device)
    return directory / f"dispatch-{name}.json"


def dump_table(
    device: str, windows: dict[MoEShape, Window], measured_with: dict[str, str]
) -> str:
    table = {
        "version": FORMAT_VERSION,
        "device": device,
        "measured_with": measured_with,
        "entries": [
            {"shape": asdict(shape), "gemv_max_m": asdict(window)}
            for shape, window in windows.items()
        ],
    }
    return json.dumps(table, indent=2) + "\n"


@cache
def load_table(directory: Path, device: str) -> dict[MoEShape, Window]:
    """Read a device's table. One that is missing or unusable holds nothing."""
    path = table_path(directory, device)
    try:
        return _parse(json.loads(path.read_bytes()), device)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        logger.warning(
            "Ignoring the MoE calibration table %s (%r); its layers run stock "
            "kernels. Restore the file.",
            path,
            error,
        )
        return {}


def _parse(table: Any, device: str) -> dict[MoEShape, Window]:
    if table["version"] != FORMAT_VERSION:
        raise ValueError(f"format version {table['version']} is not {FORMAT_VERSION}")
    if table["device"] != device:
        raise ValueError(f"it was measured on {table['device']}, not {device}")
    windows = {}
    for entry in table["entries"]:
        window = Window(**entry["gemv_max_m"])
        integers = type(window.eager) is type(window.captured) is int
        if not (integers and 0 <= window.eager <= window.captured):
            raise ValueError(f"{window} is not 0 <= eager <= captured")
        windows[MoEShape(**entry["shape"])] = window
    return windows
