# SPDX-License-Identifier: Apache-2.0
"""The fast path's offer. It imports little, since most models have no indexer."""

import torch

from vllm.config import VllmConfig
from vllm.overlay.device import Device
from vllm.overlay.tunable import Tunable


def offer(config: VllmConfig, model: torch.nn.Module, device: Device) -> list[Tunable]:
    layers = config.compilation_config.static_forward_context.values()
    if not (indexers := [each for each in layers if hasattr(each, "decode_indexer")]):
        return []
    from vllm.model_executor.kernels.attention.dsa.decode_indexer import tuning

    return tuning.tunables(config, indexers, device)
