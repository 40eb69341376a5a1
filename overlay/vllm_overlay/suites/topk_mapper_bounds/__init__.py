# SPDX-License-Identifier: Apache-2.0
"""`topk-mapper-bounds`: DeepSeek-V4's top-k mappers, stock and patched."""
