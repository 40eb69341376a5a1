# SPDX-License-Identifier: Apache-2.0
"""Call vLLM's mHC, with our kernels installed or not."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from vllm.model_executor.kernels.decode_mhc import hooks, launch
from vllm.model_executor.kernels.decode_mhc.trial import CONSTANTS
from vllm.model_executor.kernels.mhc.tilelang import mhc_fused_post_pre_tilelang
from vllm_overlay.harness.cpu_cuda import kernels_on


def call(
    inputs: launch.Inputs, constants: launch.Constants = CONSTANTS
) -> tuple[torch.Tensor, ...]:
    outputs: tuple[torch.Tensor, ...] = mhc_fused_post_pre_tilelang(
        *inputs[:-1],
        *constants[:-1],
        norm_weight=inputs.norm,
        norm_eps=constants.norm_eps,
    )
    return outputs


@contextmanager
def installed(hidden: int, device: str) -> Iterator[None]:
    with kernels_on(device), mock.patch.object(hooks, "hidden_sizes", {hidden}):
        yield
