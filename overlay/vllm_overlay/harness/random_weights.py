# SPDX-License-Identifier: Apache-2.0
"""Registers the load format `random`: seeded weights of a trained model's size.

Unlike vLLM's dummy loader, it fills packed integers too, and it varies the scales.
"""

import zlib
from typing import Any

import torch

from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

LOAD_FORMAT = "random"
# About 1 / sqrt(hidden size).
_WEIGHT = 0.02
_FP8, _NIBBLE = 64.0, 4.0
_E8M0_ONE = 127
# NVFP4's second scale lets its first ones be normal E4M3 numbers.
_SECOND_SCALE = 2.0**-10


@register_model_loader(LOAD_FORMAT)
class RandomLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        # As vLLM notes on loading such a head. Or the drafter would get the target's.
        if getattr(model, "draft_id_to_target_id", None) is not None:
            model.has_own_lm_head = True
        unfilled = {id(each) for each in model.parameters() if not each.is_meta}
        for prefix, module in model.named_modules():
            parameters = dict(module.named_parameters(recurse=False))
            is_fp8 = any(
                each.dtype == torch.float8_e4m3fn and name.endswith("weight")
                for name, each in parameters.items()
            )
            for name, parameter in parameters.items():
                if id(parameter) in unfilled:
                    unfilled.remove(id(parameter))
                    _fill(f"{prefix}.{name}", parameter.data, is_fp8, module)


def _fill(name: str, tensor: torch.Tensor, is_fp8: bool, module: Any) -> None:
    random = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))

    def draw(like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=random, device=like.device)

    scale = _WEIGHT / (_FP8 if is_fp8 else _NIBBLE)
    last = name.rpartition(".")[2]
    if last == "tid2eid":
        ranks = draw(tensor.new_empty(len(tensor), len(module.weight))).argsort()
        tensor.copy_(ranks[:, : tensor.shape[1]])
    elif any(word in last for word in ("g_idx", "shape")):
        return
    elif last in ("w13_bias", "w2_bias") and not module.moe_config.has_bias:
        tensor.zero_()
    elif "scale_2" in last:
        tensor.fill_(_SECOND_SCALE)
    elif "weight_global_scale" in last:
        tensor.fill_(1 / _SECOND_SCALE)
    elif any(word in last for word in ("global_scale", "input_scale")):
        tensor.fill_(0.5)
    elif "weight_scale" in last or last.endswith("scales"):
        scales = scale * (draw(tensor).clamp(-2, 2) / 2).exp2()
        if tensor.dtype in (torch.uint8, torch.float8_e8m0fnu):
            tensor.view(torch.uint8).copy_(scales.log2().round() + _E8M0_ONE)
        elif tensor.dtype == torch.float8_e4m3fn:
            tensor.copy_(scales / _SECOND_SCALE)
        else:
            tensor.copy_(scales)
    elif not tensor.is_floating_point():
        if tensor.ndim > 1:
            tensor.view(torch.uint8).random_(256, generator=random)
    elif tensor.ndim < 2 and "bias" not in last:
        tensor.fill_("norm" in name or name.endswith("scale"))
    else:
        size = _FP8 if tensor.dtype == torch.float8_e4m3fn else _WEIGHT
        # A stack of experts in FP32 may not fit.
        for piece in tensor.split(16) if tensor.ndim > 2 else [tensor]:
            piece.copy_((draw(piece) * size).clamp(-448, 448))
