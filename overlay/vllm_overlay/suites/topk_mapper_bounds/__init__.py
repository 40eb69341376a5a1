# SPDX-License-Identifier: Apache-2.0
"""`topk-mapper-bounds`: DeepSeek-V4's top-k mappers, stock and patched."""

CHECKS_ON = (80, 86, 89, 90, 100, 103, 120)
