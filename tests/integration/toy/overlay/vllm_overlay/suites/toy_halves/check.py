# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check`."""

from collections.abc import Iterator

from vllm.overlay.paths.toy_halves import PATH
from vllm.utils.math_utils import cdiv
from vllm_overlay.harness.finding import Finding


def findings() -> Iterator[Finding]:
    before = PATH.calls["shift"]
    half = cdiv(7, 2)
    ran = PATH.calls["shift"] == before + 1
    yield Finding("half of 7, rounded up", "4", str(half), ran and half == 4)
