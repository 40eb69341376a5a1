# SPDX-License-Identifier: Apache-2.0
"""Keep a block-FP8 weight as BF16, for a product that no FP8 kernel here computes."""

import torch

from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    GroupShape,
    scaled_dequantize,
)
from vllm.model_executor.utils import replace_parameter


class DequantizedAtLoad(UnquantizedLinearMethod):
    """Exact for DeepSeek's scales, which are powers of two."""

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if layer.weight.dtype != torch.float8_e4m3fn:
            return
        scales, block = layer.weight_scale_inv, GroupShape(*layer.weight_block_size)
        weight = scaled_dequantize(layer.weight, scales, block, torch.bfloat16)
        replace_parameter(layer, "weight", weight)
