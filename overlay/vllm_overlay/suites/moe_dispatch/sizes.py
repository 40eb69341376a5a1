# SPDX-License-Identifier: Apache-2.0
"""The token counts at which DeepGEMM is measured."""

# Up to vLLM's largest default batch, with the sizes that stock has tiles for.
PREFILL_SIZES = (256, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384)
