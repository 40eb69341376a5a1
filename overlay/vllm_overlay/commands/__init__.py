# SPDX-License-Identifier: Apache-2.0
"""The command line: arguments, output, and finding each patch's suite."""

from vllm_overlay import moved

__getattr__ = moved.attributes_of(__name__)
