# SPDX-License-Identifier: Apache-2.0
"""Tooling that applies, checks and measures the vllm-overlay patch set.

The shim imports this package in every vLLM process, so it must stay light.
"""

from vllm_overlay import moved

moved.install()

__version__ = "0.2.0"
