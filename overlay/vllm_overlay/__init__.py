# SPDX-License-Identifier: Apache-2.0
"""Tooling that applies, checks and measures the vllm-overlay patch set.

The shim imports this package in every vLLM process, so it must stay light.
"""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(
        f"vllm-overlay: error: it needs Python 3.11 or later, and {sys.executable} is "
        f"{sys.version.split()[0]}. Use a newer one, or take it off PYTHONPATH."
    )

__version__ = "0.2.0"
