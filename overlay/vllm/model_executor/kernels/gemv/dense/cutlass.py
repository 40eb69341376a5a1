# SPDX-License-Identifier: Apache-2.0
"""CUTLASS's FP8 layers, whose scales are for each row or for the whole matrix.

The GEMV takes the tokens as vLLM has quantised them. torch.compile fuses that into the
kernel before it, and could not if it lay inside a custom op.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

import vllm._custom_ops as ops
from vllm.model_executor.kernels.gemv.backends import row_major
from vllm.model_executor.kernels.gemv.dense import hooks
from vllm.model_executor.kernels.gemv.dense.direct import call_directly
from vllm.model_executor.kernels.gemv.matrix import Matrix
from vllm.utils.torch_utils import direct_register_custom_op

if TYPE_CHECKING:
    from vllm.model_executor.kernels.gemv.linear_kernel import Kernel

FP8 = torch.float8_e4m3fn


def is_wanted() -> bool:
    return hooks.is_wanted(before_compiling=bypass_the_dispatcher)


def bypass_the_dispatcher() -> None:
    call_directly(_OP.default, _product, activations=2)


def cutlass_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """In place of vLLM's function, for a matrix of tokens, and padded weights."""
    run = _OP if torch.compiler.is_compiling() else _product
    return run(a, scale_a, b, scale_b, bias, out_dtype)


def _product(
    x: torch.Tensor,
    token_scales: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    tokens, output = x.shape[0], None
    if tokens <= hooks.MAX_TOKENS:
        output = hooks.try_matrix(
            x, lambda: row_major(weight.T, dtype, scales), bias, dtype, token_scales
        )
    if output is None:
        output = x.new_empty((tokens, weight.shape[1]), dtype=dtype)
        torch.ops._C.cutlass_scaled_mm.default(
            output, x, weight, token_scales, scales, bias
        )
    return output


def _product_fake(
    x: torch.Tensor, token_scales: torch.Tensor, weight: torch.Tensor, *others: Any
) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[1]), dtype=others[-1])


class Fp8Layer:
    """As `kinds.Layer`, but for tokens of its own, since neither arm quantises."""

    def __init__(self, module: Any, matrix: Matrix, dtype: torch.dtype) -> None:
        self.module, self.matrix, self.dtype = module, matrix, dtype

    def stock(self, x: torch.Tensor) -> torch.Tensor:
        tokens, scales = self._like(x)
        own = self.matrix.tensors
        return ops.cutlass_scaled_mm(
            tokens, own.values.T, scales, own.row_scales, self.dtype
        )

    def gemv(self, kernel: "Kernel", x: torch.Tensor) -> torch.Tensor:
        tokens, scales = self._like(x)
        return kernel(self.matrix, tokens, token_scales=scales)

    def exact(self, x: torch.Tensor) -> torch.Tensor:
        tokens, scales = self._like(x)
        return self.matrix.apply(tokens.float() * scales)

    def _like(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, scales = self._most
        return tokens[: len(x)], scales[: len(x)]

    @cached_property
    def _most(self) -> tuple[torch.Tensor, torch.Tensor]:
        device = self.matrix.tensors.values.device
        random = torch.Generator(device).manual_seed(0)
        shape = hooks.MAX_TOKENS, self.matrix.stored.layout.columns
        tokens = 64 * torch.randn(shape, generator=random, device=device)
        scales = torch.linspace(0.01, 0.02, len(tokens), device=device)
        return tokens.clamp(-448, 448).to(FP8), scales.float()[:, None]


direct_register_custom_op("linear_gemv_fp8", _product, fake_impl=_product_fake)
_OP = torch.ops.vllm.linear_gemv_fp8
