# SPDX-License-Identifier: Apache-2.0
"""The variables that keep vLLM and its libraries off the network."""

OFFLINE = {
    # Or vLLM asks NVIDIA's server whether it could fetch FlashInfer's binaries.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
