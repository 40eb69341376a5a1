# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `msa-planner`."""

from collections.abc import Iterator

from vllm_overlay.harness.finding import Finding
from vllm_overlay.suites.msa_planner import inputs, library, parity

_CASES = 100


def findings() -> Iterator[Finding]:
    if library.compiler("cpu") is None:
        yield Finding("it needs g++ on PATH", "", "", None)
        return
    for copy in library.COPIES:
        cases = (inputs.seeded(seed, copy == "main") for seed in range(_CASES))
        paths = parity.tally(*library.load_both(copy, "cpu"), cases)
        yield Finding(
            f"plans of the {copy} copy, bitwise",
            f"{_CASES} cases",
            ", ".join(f"{count} {path}" for path, count in paths.most_common()),
            paths["waves"] > 0 and not paths[parity.DIFFERENT],
        )
