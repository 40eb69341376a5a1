# SPDX-License-Identifier: Apache-2.0
"""Add entries to a calibration table, and keep everything else that it holds."""

import json
import os
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.fused_moe.dispatch import table
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import locked, write_atomically


def prepare(directory: Path, device: str) -> None:
    """Fail now if a measurement could not be saved."""
    path = table.table_path(directory, device)
    _read(path, device)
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
    path = table.table_path(directory, device)
    entry = {
        "shape": asdict(shape),
        **table.window_fields(window),
        "measured_with": {name: version(name) for name in ("vllm", "torch", "triton")},
    }
    # Several GPUs of one machine may be calibrating different shapes.
    with locked(path.parent):
        contents = _read(path, device)
        same = [each for each in contents["entries"] if each["shape"] == entry["shape"]]
        for each in same:
            each.update(entry)
        if not same:
            contents["entries"].append(entry)
        write_atomically(path, f"{json.dumps(contents, indent=2)}\n".encode())
    return path


def _read(path: Path, device: str) -> dict[str, Any]:
    if not path.exists():
        return {"version": table.FORMAT_VERSION, "device": device, "entries": []}
    try:
        contents: dict[str, Any] = json.loads(path.read_bytes())
        table.parse_table(contents, device)
    except table.UNUSABLE as error:
        raise OverlayError(
            f"cannot add to {path} ({error!r}). Move it away, or if a newer "
            "vllm-overlay wrote it, calibrate with that."
        ) from None
    return contents
