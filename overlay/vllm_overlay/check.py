# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay check`: drive each patch through vLLM's entry point, beside stock."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vllm_overlay import launch
from vllm_overlay.merge import current_merge
from vllm_overlay.output import format_table

_COMPILE_KEY = """
from vllm.config.utils import hash_factors
from vllm.envs import compile_factors
print(hash_factors(compile_factors())[:12])
"""


@dataclass(frozen=True)
class Finding:
    what: str
    stock: str
    overlay: str
    passed: bool


def check() -> int:
    patches = current_merge().patches
    # On a CPU, vLLM warns about every GPU library that it cannot load.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm_overlay.cpu import emulate_gpu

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
                result = "ok" if found.passed else "FAILED"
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


def _moe_dispatch() -> Iterator[Finding]:
    from vllm_overlay.moe.check import findings

    return findings()


CHECKS: dict[str, Callable[[], Iterator[Finding]]] = {
    "overlay-hooks": _overlay_hooks,
    "moe-dispatch": _moe_dispatch,
}
