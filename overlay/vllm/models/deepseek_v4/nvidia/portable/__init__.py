# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4 on NVIDIA GPUs that have neither DeepGEMM nor FlashMLA."""
