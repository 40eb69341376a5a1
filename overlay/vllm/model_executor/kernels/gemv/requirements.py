# SPDX-License-Identifier: Apache-2.0
"""What the fused MoE block and the linear GEMV ask of an engine and of a result."""

from vllm.model_executor.kernels.hopper.requirements import why_not_kernels

__all__ = ["ERROR_RATIO", "ROUNDING", "STOCK_ERROR", "why_not_kernels"]

# Stock is this close to FP32 unless we misread the layout. FP8 activations give 0.05 in
# a MoE block.
STOCK_ERROR = 0.2
# Our error is at most this many times stock's, plus the output's rounding.
ERROR_RATIO, ROUNDING = 1.1, 2.0**-8
