# SPDX-License-Identifier: Apache-2.0
"""Registers the load format `hollow`, which converts each kind of expert layer once.

Some backends convert weights one expert at a time, which would take minutes.
"""

from functools import partial
from typing import Any

import torch

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

LOAD_FORMAT = "hollow"


@register_model_loader(LOAD_FORMAT)
class HollowLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        firsts: dict[str, RoutedExperts] = {}
        for layer in model.modules():
            if isinstance(layer, RoutedExperts):
                first = firsts.setdefault(_signature(layer), layer)
                if first.quant_method is not layer.quant_method:
                    convert = partial(_adopt, first)
                    layer.quant_method.process_weights_after_loading = convert


def _signature(layer: RoutedExperts) -> str:
    tensors = [(name, p.shape, p.dtype) for name, p in layer.named_parameters()]
    return repr((type(layer.quant_method), layer.moe_config, tensors))


def _adopt(first: RoutedExperts, layer: RoutedExperts) -> None:
    layer._parameters, layer.quant_method = first._parameters, first.quant_method
    for name, value in vars(first).items():
        vars(layer).setdefault(name, value)
