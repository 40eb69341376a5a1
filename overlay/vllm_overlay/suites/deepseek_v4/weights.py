# SPDX-License-Identifier: Apache-2.0
"""Registers the load format `seeded`: weights at the scale of a trained model's.

vLLM's dummy weights are so small that the output ignores which keys were selected.
"""

import zlib
from typing import Any

import torch

from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

LOAD_FORMAT = "seeded"
_FP8_SCALE = 2.0**-12
# Attention averages hundreds of random values. This makes its sum count again.
_ATTENTION_GAIN = 8


@register_model_loader(LOAD_FORMAT)
class SeededLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point():
                parameter.data.copy_(_values(name, parameter))


def _values(name: str, like: torch.Tensor) -> torch.Tensor:
    if "weight_scale" in name:
        return torch.tensor(_FP8_SCALE * (_ATTENTION_GAIN if "wo_b" in name else 1))
    if like.ndim < 2:
        return torch.tensor(float("norm" in name or name.endswith("scale")))
    random = torch.Generator(like.device).manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(like.shape, generator=random, device=like.device)
    if "embed_tokens" not in name:
        values /= like.shape[-1] ** 0.5
    if like.dtype == torch.float8_e4m3fn:
        values = (values / _FP8_SCALE).clamp(-448, 448)
    return values
