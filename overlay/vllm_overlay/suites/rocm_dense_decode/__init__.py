# SPDX-License-Identifier: Apache-2.0
"""`rocm-dense-decode`: DeepSeek-V4's decode attention on ROCm's kernels."""

CHECKS_ON = (90,)
