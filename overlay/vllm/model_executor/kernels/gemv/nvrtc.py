# SPDX-License-Identifier: Apache-2.0
"""Another name for `vllm.model_executor.kernels.hopper.nvrtc`."""

from vllm.model_executor.kernels.hopper.nvrtc import Program

__all__ = ["Program"]
