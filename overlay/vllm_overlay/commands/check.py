# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay check`: drive each patch through vLLM's entry point, beside stock."""

import importlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vllm_overlay.core import launch
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import format_table

_COMPILE_KEY = """
from vllm.config.utils import hash_factors
from vllm.envs import compile_factors
print(hash_factors(compile_factors())[:12])
"""
_RESULTS = {True: "ok", False: "FAILED", None: "skipped"}


@dataclass(frozen=True)
class Finding:
    what: str
    stock: str
    overlay: str
    # None if it could not be checked here.
    passed: bool | None


def check() -> int:
    patches = current_merge().patches
    # On a CPU, vLLM warns about every GPU library that it cannot load.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm_overlay.harness.cpu import emulate_gpu

    print("Checking on the CPU, with kernels in Triton's interpreter.", flush=True)
    emulate_gpu()
    launch.enable()
    rows = []
    for patch in patches:
        if patch.state not in ("applied", "upstream"):
            rows.append((patch.name, patch.reason, "", "", "skipped"))
        elif patch.name not in CHECKS:
            rows.append((patch.name, "it has no check", "", "", "skipped"))
        else:
            for found in CHECKS[patch.name]():
                result = _RESULTS[found.passed]
                rows.append(
                    (patch.name, found.what, found.stock, found.overlay, result)
                )
    print(format_table(("patch", "check", "stock", "overlay", "result"), rows))
    return any(row[-1] == "FAILED" for row in rows)


def _overlay_hooks() -> Iterator[Finding]:
    stock, overlay = (
        subprocess.run(
            [sys.executable, "-c", _COMPILE_KEY],
            env=launch.environment(**variables),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout.split()[-1]
        for variables in ({"VLLM_OVERLAY_DISABLE": "all"}, {})
    )
    # A vLLM with the patches built in is its own stock.
    patched = current_merge().digest is not None
    yield Finding("compile cache key", stock, overlay, (stock != overlay) == patched)


def _rows_of(module: str) -> Callable[[], Iterator[Finding]]:
    """Imported late, since it may import vLLM."""
    return lambda: importlib.import_module(f"vllm_overlay.{module}").findings()


CHECKS: dict[str, Callable[[], Iterator[Finding]]] = {
    "overlay-hooks": _overlay_hooks,
    "moe-dispatch": _rows_of("moe.check"),
    "msa-planner": _rows_of("planner.check"),
    "topk-mapper-bounds": _rows_of("dsv4.mapper"),
    "rocm-dense-decode": _rows_of("dsv4.check_rocm"),
    "context-buckets": _rows_of("dsv4.check_buckets"),
    "dsv4-indexer": _rows_of("indexer.check"),
    "dsv4-portable": _rows_of("portable.check"),
}
