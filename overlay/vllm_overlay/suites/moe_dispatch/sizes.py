# SPDX-License-Identifier: Apache-2.0
"""The token counts and the shapes that are measured. This imports nothing."""

# What the GEMV and DeepGEMM have to gain, since their table outlives an upgrade.
MIN_SPEEDUP = 1.03
# Up to vLLM's largest default batch, with the sizes that stock has tiles for.
PREFILL_SIZES = (256, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384)
# Those of `bench moe`: the number of experts, N, K and top-k.
SHAPES = {
    "qwen3.5-tp4": (256, 128, 2048, 8),
    "qwen3.5-tp1": (256, 512, 2048, 8),
    "v4-flash-tp8": (256, 256, 4096, 6),
    "v2-lite": (64, 1408, 2048, 6),
    "qwen3-30b": (128, 768, 2048, 8),
}
