# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay check`: drive each patch through vLLM's entry point, beside stock."""

import os

from vllm_overlay.commands import discovery
from vllm_overlay.core import launch
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import format_table

_RESULTS = {True: "ok", False: "FAILED", None: "skipped"}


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
        elif (suite := discovery.module_of(patch.name, "check")) is None:
            rows.append((patch.name, "it has no check", "", "", "skipped"))
        else:
            for found in suite.findings():
                result = _RESULTS[found.passed]
                rows.append(
                    (patch.name, found.what, found.stock, found.overlay, result)
                )
    print(format_table(("patch", "check", "stock", "overlay", "result"), rows))
    return any(row[-1] == "FAILED" for row in rows)
