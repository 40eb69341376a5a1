# SPDX-License-Identifier: Apache-2.0
"""Keep a block-FP8 weight as BF16, for a product that no FP8 kernel here computes."""

import torch

from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.utils import replace_parameter


class DequantizedAtLoad(UnquantizedLinearMethod):
    """Exact for DeepSeek's scales, which are powers of two."""

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if layer.weight.dtype != torch.float8_e4m3fn:
            return
        scales = layer.weight_scale_inv.float()
        rows, columns = layer.weight_block_size
        blocks = layer.weight.float().view(len(scales), rows, -1, columns)
        weight = (blocks * scales[:, None, :, None]).view_as(layer.weight)
        replace_parameter(layer, "weight", weight.bfloat16())
