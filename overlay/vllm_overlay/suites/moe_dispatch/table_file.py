# SPDX-License-Identifier: Apache-2.0
"""Add entries to a calibration table, and keep everything else that it holds."""

import json
import os
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.fused_moe.dispatch import table
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.overlay.tunable import winning_run
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import locked, write_atomically


def prepare(directory: Path, device: str) -> None:
    """Fail now if a measurement could not be saved."""
    for version in (1, 2):
        _read(path := table.table_path(directory, device, version), device, version)
    directory = path.parent
    try:
        if not str(directory).startswith("~"):  # There is no home directory.
            directory.mkdir(parents=True, exist_ok=True)
        writable = os.access(directory, os.W_OK)
    except OSError:
        writable = False
    if not writable:
        raise OverlayError(
            f"cannot write in {directory}. Set VLLM_OVERLAY_MOE_TABLES to a writable "
            "directory, here and for `vllm serve`."
        )


def save(directory: Path, device: str, shape: MoEShape, window: table.Window) -> Path:
    fields = {
        "gemv_max_m": {"eager": window.eager, "captured": window.captured},
        "deepgemm_m": _limits(window.deepgemm),
    }
    return _save(directory, device, 1, {"shape": asdict(shape)}, fields)


def save_block(
    directory: Path, device: str, key: table.BlockKey, speedups: dict[int, float]
) -> Path:
    fields = {
        "block_m": _limits(winning_run(speedups)),
        "speedups": {str(m): round(each, 2) for m, each in speedups.items()},
    }
    return _save(directory, device, 2, asdict(key), fields)


def _limits(sizes: range) -> dict[str, int] | None:
    return {"min": sizes[0], "max": sizes[-1]} if sizes else None


def _save(
    directory: Path,
    device: str,
    version: int,
    key: dict[str, Any],
    fields: dict[str, Any],
) -> Path:
    path = table.table_path(directory, device, version)
    packages = {name: metadata.version(name) for name in ("vllm", "torch", "triton")}
    entry = key | fields | {"measured_with": packages}
    path.parent.mkdir(parents=True, exist_ok=True)
    # Several GPUs of one machine may be calibrating different shapes.
    with locked(path.parent):
        contents = _read(path, device, version)
        same = [each for each in contents["entries"] if key.items() <= each.items()]
        for each in same:
            each.update(entry)
        if not same:
            contents["entries"].append(entry)
        write_atomically(path, f"{json.dumps(contents, indent=2)}\n".encode())
    return path


def _read(path: Path, device: str, version: int) -> dict[str, Any]:
    if not path.exists():
        return {"version": version, "device": device, "entries": []}
    try:
        contents: dict[str, Any] = json.loads(path.read_bytes())
        table.parse_table(contents, device, version)
    except table.UNUSABLE as error:
        raise OverlayError(
            f"cannot add to {path} ({error!r}). Move it away, or if a newer "
            "vllm-overlay wrote it, calibrate with that."
        ) from None
    return contents
