# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `msa-planner`."""

from collections.abc import Iterator

from vllm_overlay.harness.finding import Finding
from vllm_overlay.harness.gpu import architecture
from vllm_overlay.suites.msa_planner import inputs, library, parity

_CASES = 100


def findings(device: str = "cpu") -> Iterator[Finding]:
    target = "cpu" if device == "cpu" else architecture()
    if library.compiler(target) is None:
        needed = "g++" if device == "cpu" else "nvcc"
        yield Finding(f"it needs {needed} on PATH", "", "", None)
        return
    for copy in library.COPIES:
        cases = (inputs.seeded(seed, copy == "main") for seed in range(_CASES))
        paths = parity.tally(*library.load_both(copy, target), cases)
        yield Finding(
            f"plans of the {copy} copy, bitwise",
            f"{_CASES} cases",
            ", ".join(f"{count} {path}" for path, count in paths.most_common()),
            paths["waves"] > 0 and not paths[parity.DIFFERENT],
        )
