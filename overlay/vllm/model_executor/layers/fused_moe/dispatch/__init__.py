# SPDX-License-Identifier: Apache-2.0
"""Calibrated dispatch of block-FP8 MoE calls: a GEMV for few tokens, else stock."""
