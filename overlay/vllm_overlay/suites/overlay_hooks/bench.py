# SPDX-License-Identifier: Apache-2.0
"""`bench import`: what the shim adds to `import vllm`, with and without a tree."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from vllm_overlay.core import launch
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import results

BUDGET_MS = {"child": 30, "warm": 150, "cold": 3000}
_ROUNDS = 9
# vLLM imports torch either way. Its seconds, and their noise, would drown the shim.
_PROBE = """
import time, torch, torch._inductor.lowering
start = time.perf_counter()
import vllm
print(time.perf_counter() - start)
"""
_PARENT = f"""
import subprocess, sys, vllm
sys.exit(subprocess.call([sys.executable, "-c", {_PROBE!r}]))
"""


def bench(output: Path | None) -> None:
    check_writable(output)
    current_merge()  # Report a broken patch set before timing anything.
    samples: dict[str, list[float]] = {case: [] for case in ("stock", *BUDGET_MS)}
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory(prefix="vllm-overlay-") as cache:
            overlay = launch.environment(VLLM_OVERLAY_CACHE=cache)
            _, _, others = overlay["PYTHONPATH"].partition(os.pathsep)
            samples["stock"].append(_import_time(overlay | {"PYTHONPATH": others}))
            samples["cold"].append(_import_time(overlay))
            samples["warm"].append(_import_time(overlay))
            samples["child"].append(_import_time(overlay, _PARENT))

    stock = statistics.median(samples["stock"])
    rows, lines = [], []
    for case, budget in BUDGET_MS.items():
        time = statistics.median(samples[case])
        rows.append(results.Row("import", {"cache": case}, None, stock, time))
        milliseconds = (f"{us / 1000:.0f}" for us in (stock, time, time - stock))
        lines.append((case, *milliseconds, budget))
    results.save(output, rows)
    print("Milliseconds in `import vllm`, after torch is imported.")
    print(format_table(("cache", "stock", "overlay", "added", "budget"), lines))


def _import_time(environment: dict[str, str], code: str = _PROBE) -> float:
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise OverlayError(f"`import vllm` failed:\n{done.stderr}")
    return float(done.stdout.split()[-1]) * 1e6
