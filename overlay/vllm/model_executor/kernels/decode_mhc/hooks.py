# SPDX-License-Identifier: Apache-2.0
"""What vLLM's mHC calls in each step."""

from typing import Any

from vllm.model_executor.kernels.decode_mhc import launch
from vllm.overlay.paths.decode_mhc import PATH

MAX_TOKENS = 16
# Those whose kernels have passed their check on every rank.
hidden_sizes: set[int] = set()


def try_post_and_pre(
    tensors: tuple[Any, ...], constants: tuple[Any, ...], norm_eps: float
) -> launch.Outputs | None:
    """None leaves the call to stock. The tuples are in the orders of `launch`."""
    shape = tensors[0].shape
    if not 0 < shape[0] <= MAX_TOKENS or shape[-1] not in hidden_sizes:
        return None
    inputs = launch.Inputs._make(tensors)
    if inputs.norm is None or not launch.is_readable(inputs):
        return None
    PATH.count("mhc")
    return launch.run(inputs, launch.Constants._make((*constants, norm_eps)))
