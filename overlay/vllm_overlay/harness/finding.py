# SPDX-License-Identifier: Apache-2.0
"""One row of `vllm-overlay check`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    what: str
    stock: str
    overlay: str
    # None if it could not be checked here.
    passed: bool | None
