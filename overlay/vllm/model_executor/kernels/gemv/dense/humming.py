# SPDX-License-Identifier: Apache-2.0
"""Humming's linear layers with 4-bit weights and 16-bit activations."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch

from vllm.model_executor.kernels.gemv.backends import humming
from vllm.model_executor.kernels.gemv.dense import hooks
from vllm.model_executor.kernels.gemv.layouts import Tensors
from vllm.utils import humming as library
from vllm.utils.torch_utils import direct_register_custom_op

_TENSORS = ("weight", "weight_scale", "zero_point", "weight_scale_2", "bias", "locks")
_KNOWN = {"inputs", *_TENSORS, "compute_config", "hadamard_block_size"}


def humming_forward(config: Any, **arguments: Any) -> torch.Tensor:
    """In place of Humming's function. `config` is its `LayerConfig`."""
    if (
        config.b_dtype.num_bits != 4
        or config.input_quant_mode.should_quantize
        or config.pad_shape_n + config.pad_shape_k > 0
        or (arguments["hadamard_block_size"] or 1) > 1
        or any(arguments[name] is not None for name in arguments if name not in _KNOWN)
    ):
        return library.humming_forward(config, **arguments)
    run: Callable[..., torch.Tensor] = (
        _OP if torch.compiler.is_compiling() else _product
    )
    tensors = [arguments[name] for name in _TENSORS]
    settings = config.to_str(), arguments["compute_config"], config.shape_n
    return run(arguments["inputs"], *tensors, *settings)


@functools.cache
def _config(text: str) -> Any:
    return library.LayerConfig(**json.loads(text))


def _product(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    zero_points: torch.Tensor | None,
    second_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    locks: torch.Tensor,
    config: str,
    compute_config: str,
    rows: int,
) -> torch.Tensor:
    from humming.ops import humming_gemm

    tensors = Tensors(weight, scales, zero_points, second_scale)
    output = hooks.try_matrix(
        x, lambda: humming(_config(config), tensors, x.dtype), bias
    )
    if output is not None:
        return output
    return humming_gemm(
        layer_config=config,
        compute_config=compute_config,
        inputs=x,
        weight=weight,
        weight_scale=scales,
        zero_point=zero_points,
        weight_scale_2=second_scale,
        bias=bias,
        locks=locks,
    )


def _product_fake(x: torch.Tensor, *others: Any) -> torch.Tensor:
    return x.new_empty((x.shape[0], others[-1]))


direct_register_custom_op("linear_gemv_humming", _product, fake_impl=_product_fake)
_OP = torch.ops.vllm.linear_gemv_humming
