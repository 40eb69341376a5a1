# SPDX-License-Identifier: Apache-2.0
"""Faster kernels for MoE layers: the fused block, the GEMV and DeepGEMM."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import Variable, choice

MOE_BACKENDS = ("auto", "gemv", "upstream", "deepgemm", "block")


def moe_table_directories() -> tuple[Path, Path]:
    """Where the user's calibration tables are, and where the shipped ones are."""
    from vllm import envs

    own = os.environ.get("VLLM_OVERLAY_MOE_TABLES", "").strip()
    return (
        Path(os.path.expanduser(own or f"{envs.VLLM_CONFIG_ROOT}/overlay")),
        # Beside vLLM's tile configs: its setup.py packages that directory's JSON.
        Path(__file__).parents[2] / "model_executor/layers/fused_moe/configs",
    )


def _tables_digest() -> str:
    hasher = hashlib.sha256()
    for directory in moe_table_directories():
        # A table that cannot be read is reported where it is needed.
        with suppress(OSError):
            tables = [directory] if directory.is_file() else []
            for table in tables or sorted(directory.glob("dispatch-*.json")):
                hasher.update(table.read_bytes())
    return hasher.hexdigest()[:16]


# Whether a first start measures the fused block. The ranks settle on one result.
CALIBRATE = choice(
    "VLLM_OVERLAY_MOE_CALIBRATE",
    ("1", "0"),
    affects_compile_cache=False,
    ranks_must_agree=True,
)
PATH = FastPath(
    "moe-dispatch",
    "MoE dispatch",
    (
        # Which kernels run the layers; "auto" follows the calibration table.
        choice(
            "VLLM_OVERLAY_MOE_BACKEND",
            MOE_BACKENDS,
            affects_compile_cache=True,
            ranks_must_agree=True,
        ),
        CALIBRATE,
        Variable(
            name="VLLM_OVERLAY_MOE_TABLES",
            read=_tables_digest,
            is_directory=True,
            affects_compile_cache=True,
            ranks_must_agree=True,
        ),
    ),
    serves="models with MoE layers",
    offer=(
        "before_capture",
        "vllm.model_executor.layers.fused_moe.dispatch.block.start.offer",
    ),
    otherwise="no fused block",
)
