# SPDX-License-Identifier: Apache-2.0
"""Build our kernels as PTX for an older GPU, while vLLM still sees Hopper."""

import os
from dataclasses import replace

# It holds the capability, such as 80.
VARIABLE = "TESTS_BUILD_FOR"
CAPABILITIES = (80, 89)


def variables(capability):
    return {VARIABLE: str(capability), "VLLM_OVERLAY_OTHER_GPUS": "1"}


def install_if_asked():
    """With a GB10's limits, which are the tightest of the other GPUs'."""
    if capability := os.environ.get(VARIABLE):
        from vllm.overlay import device

        os.environ.update(variables(capability))
        limits = {"capability": int(capability), "sms": 48, "shared_bytes": 99 << 10}
        device._current = replace(device.current_device(), builds_ptx=True, **limits)
