# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `overlay-hooks`."""

import subprocess
import sys
from collections.abc import Iterator

from vllm_overlay.core import launch
from vllm_overlay.core.merge import current_merge
from vllm_overlay.harness.finding import Finding

_COMPILE_KEY = """
from vllm.config.utils import hash_factors
from vllm.envs import compile_factors
print(hash_factors(compile_factors())[:12])
"""


def findings() -> Iterator[Finding]:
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
