# SPDX-License-Identifier: Apache-2.0
"""The portable path's offer. A module of V4's package would import the whole model."""

import torch

from vllm.config import VllmConfig
from vllm.overlay.device import Device
from vllm.overlay.paths.dsv4_portable import PATH
from vllm.overlay.tunable import Tunable


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    if not PATH.decisions:  # A model that takes the path has said so by now.
        return []
    from vllm.models.deepseek_v4.nvidia.portable.self_check import kinds_in

    return kinds_in(model)
