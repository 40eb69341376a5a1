# SPDX-License-Identifier: Apache-2.0
"""What `vllm-overlay explain` says of this patch."""

from vllm.platforms import current_platform
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.outlook import Outlook, only_for

_MODELS = ("vllm.models.deepseek_v4.", "vllm.models.deepseek_v41.")


def outlook(runner: GPUModelRunner) -> Outlook:
    layers = runner.get_model().modules()
    if current_platform.is_cuda() and any(
        type(layer).__module__.startswith(_MODELS) and getattr(layer, "indexer", None)
        for layer in layers
    ):
        return Outlook(True, ["The top-k mapper stays inside the block table."])
    return only_for("DeepSeek-V4 and V4.1, on GPUs other than AMD's")
