# SPDX-License-Identifier: Apache-2.0
"""Tooling that applies, checks and measures the vllm-overlay patch set.

The shim imports this package in every vLLM process. `shim` and everything that
it imports use the standard library only.
"""

__version__ = "0.2.0"
