# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check`."""

from collections.abc import Iterator

import torch

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.toy_relu2 import Relu2
from vllm.model_executor.layers.activation import ReLUSquaredActivation
from vllm.overlay.paths.toy_relu2 import PATH
from vllm_overlay.harness.cpu_cuda import kernels_on
from vllm_overlay.harness.finding import Finding


def findings(device: str = "cpu") -> Iterator[Finding]:
    with set_current_vllm_config(VllmConfig()), kernels_on(device):
        layer, x = ReLUSquaredActivation(), torch.tensor([[-2, 3]], device=device)
        layer.toy = {1: Relu2(64)}
        found = layer.forward_cuda(x.bfloat16()).tolist()
    passed = found == [[0, 9]] and PATH.calls["relu2"] == 1
    yield Finding("-2 and 3", "[[0, 9]]", str(found), passed)
