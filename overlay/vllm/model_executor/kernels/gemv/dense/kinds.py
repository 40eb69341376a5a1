# SPDX-License-Identifier: Apache-2.0
"""Sort a model's linear layers into kinds, which share a kernel and a calibration."""

from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

import torch

from vllm.model_executor.kernels.gemv.dense.cutlass import FP8, Fp8Layer
from vllm.model_executor.kernels.gemv.dense.grouped import GroupedLayer
from vllm.model_executor.kernels.gemv.layouts import STEP, Humming
from vllm.model_executor.kernels.gemv.linear import (
    HUMMING,
    MARLIN,
    linear_kernel,
    linear_weights,
)
from vllm.model_executor.kernels.gemv.linear_kernel import Kernel
from vllm.model_executor.kernels.gemv.matrix import Matrix, Stored
from vllm.model_executor.kernels.linear import (
    CutlassFp8LinearKernel,
    FlashInferFp8DeepGemmDynamicBlockLinearKernel,
)
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.overlay.paths.linear_gemv import PATH
from vllm.overlay.reasons import NOT_16_BIT, refuse_if
from vllm.overlay.tunable import by_kind

# Their hooks lie in vLLM's own custom ops.
_HOOKED = (FlashInferFp8DeepGemmDynamicBlockLinearKernel, *MARLIN)


@dataclass(frozen=True)
class Kind:
    stored: Stored
    dtype: torch.dtype
    # Of a `GroupedLayer`.
    groups: int = 0
    # Of an `Fp8Layer`.
    takes_fp8: bool = False
    most_tokens: int = 8

    @property
    def input_dtype(self) -> torch.dtype:
        return FP8 if self.takes_fp8 else self.dtype

    def __str__(self) -> str:
        layout = self.stored.layout
        groups = f" in {self.groups} groups" if self.groups else ""
        wide = f" to {self.most_tokens} tokens" if self.most_tokens > 8 else ""
        return f"{layout.format} N={layout.rows} K={layout.columns}{groups}{wide}"


class Layer(NamedTuple):
    module: LinearBase
    matrix: Matrix

    def stock(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """For as long as its kind has no kernel."""
        return self.module.quant_method.apply(self.module, x, bias)

    def gemv(
        self, kernel: Kernel, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return kernel(self.matrix, x, bias)

    def exact(self, x: torch.Tensor) -> torch.Tensor:
        return self.matrix.apply(x.float())


AnyLayer = Layer | GroupedLayer | Fp8Layer


def has_reordered_bias(layer: AnyLayer) -> TypeGuard[Layer]:
    """Humming and Marlin store a bias in an order of their own."""
    return (
        isinstance(layer, Layer)
        and isinstance(layer.matrix.stored.layout, Humming)
        and layer.module.bias is not None
    )


def find_kinds(
    model: torch.nn.Module, dtype: torch.dtype
) -> dict[Kind, list[AnyLayer]]:
    """A start checks a kind's first layer, so those with a reordered bias lead."""
    modules = (each for each in model.modules() if isinstance(each, LinearBase))
    kinds = by_kind(PATH, modules, lambda module: recognise(module, dtype))
    return {
        kind: sorted(layers, key=has_reordered_bias, reverse=True)
        for kind, layers in kinds.items()
    }


def recognise(module: LinearBase, dtype: torch.dtype) -> tuple[Kind, AnyLayer]:
    if hasattr(module, "grouped_forward"):
        refuse_if(dtype != torch.bfloat16, "the grouped projection is not for BF16")
        layer = GroupedLayer(module)
        return Kind(layer.matrix.stored, dtype, layer.groups), layer
    matrix = _weights(module, dtype)
    if type(linear_kernel(module)) is CutlassFp8LinearKernel:
        return Kind(matrix.stored, dtype, takes_fp8=True), Fp8Layer(
            module, matrix, dtype
        )
    return Kind(matrix.stored, dtype), Layer(module, matrix)


def _weights(module: LinearBase, dtype: torch.dtype) -> Matrix:
    """Without the bias, which a call passes. Only one rank may add it."""
    refuse_if(dtype not in (torch.bfloat16, torch.float16), NOT_16_BIT)
    kernel = linear_kernel(module)
    asked = module if type(kernel) in HUMMING else kernel
    # A subclass inherits the flag, but has a kernel of its own.
    is_subclass = UnquantizedLinearMethod in type(kernel).__mro__[1:]
    is_hooked = getattr(asked, "use_gemv", False) or type(kernel) in _HOOKED
    refuse_if(
        is_subclass or not is_hooked,
        f"vLLM chose {type(kernel).__name__}",
    )
    is_stack = hasattr(module, "weight") and module.weight.ndim != 2
    refuse_if(is_stack, "their weights are not one matrix")
    matrix = linear_weights(module, dtype, with_bias=False)
    layout = matrix.stored.layout
    refuse_if(layout.columns % STEP, f"K is not a multiple of {STEP}")
    if type(kernel) in HUMMING + MARLIN:
        columns = getattr(module, "input_size_per_partition", module.input_size)
        refuse_if(
            (layout.rows, layout.columns)
            != (sum(module.output_partition_sizes), columns),
            f"{type(kernel).__name__} has padded their weights",
        )
    return matrix
