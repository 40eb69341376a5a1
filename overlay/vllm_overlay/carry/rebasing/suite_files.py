# SPDX-License-Identifier: Apache-2.0
"""Find the checks and benchmarks that a rebase must verify along with a patch."""

import re
from pathlib import Path

_USES_VLLM = re.compile(rb"(?:from |import |\")vllm[. ]")


def suite_files(overlay: Path, patch: str) -> list[str]:
    """The files that use vLLM in the patch's suite, and in what all suites share."""
    package = overlay / "vllm_overlay"
    own = package / "suites" / patch.replace("-", "_")
    if not own.is_dir():
        return []
    shared = [
        each for each in own.parent.glob("*/") if not (each / "check.py").exists()
    ]
    return sorted(
        str(file.relative_to(overlay))
        for directory in {own, package / "harness", *shared}
        for file in directory.rglob("*.py")
        if _USES_VLLM.search(file.read_bytes())
    )
