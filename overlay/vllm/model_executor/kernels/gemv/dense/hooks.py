# SPDX-License-Identifier: Apache-2.0
"""What vLLM's linear kernels call, where the number of tokens is concrete.

A call is matched by the layout of its weights, so nothing here outlives a reload.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from vllm.config import CompilationMode, VllmConfig, get_current_vllm_config_or_none
from vllm.model_executor.kernels.gemv.backends import machete, row_major
from vllm.model_executor.kernels.gemv.dense.direct import call_directly
from vllm.model_executor.kernels.gemv.layouts import Tensors
from vllm.model_executor.kernels.gemv.matrix import Matrix, Stored
from vllm.model_executor.kernels.jit.requirements import why_not_kernels
from vllm.overlay.device import Device, current_device
from vllm.overlay.paths.linear_gemv import ENABLED, PATH
from vllm.overlay.reasons import Checks, Unsupported, predicate, setting, unless
from vllm.scalar_type import ScalarType, scalar_types
from vllm.utils.torch_utils import direct_register_custom_op

if TYPE_CHECKING:
    from vllm.model_executor.kernels.gemv.linear_kernel import Kernel

MAX_TOKENS = 64
_UINT4B8, _UINT4 = scalar_types.uint4b8.id, scalar_types.uint4.id
# By layout, activations' dtype and number of tokens. The tuner fills it.
kernels: dict[tuple[Stored, torch.dtype, int], "Kernel"] = {}


@predicate
def why_not_engine(config: VllmConfig, device: Device) -> Checks:
    yield ENABLED.read() == "0", setting(ENABLED.name, 0)
    yield unless(why_not_kernels(config, device))


def bypass_the_dispatcher() -> None:
    """Before Inductor compiles a graph, and before vLLM loads one from its cache."""
    for op, function, stock in (
        (_OP, _unquantized, _unquantized_source),
        (_FP32_OP, _to_fp32, _to_fp32_source),
        (_INT4_OP, _int4, _int4_source),
    ):
        call_directly(op.default, function, stock=stock, most_tokens=MAX_TOKENS)


def is_wanted(
    config: VllmConfig | None = None,
    before_compiling: Callable[[], None] = bypass_the_dispatcher,
) -> bool:
    """This decides what torch.compile sees, so it must not depend on any timing."""
    config = config or get_current_vllm_config_or_none()
    if config is None or why_not_engine(config, current_device()):
        return False
    if config.compilation_config.mode != CompilationMode.NONE:
        before_compiling()
    return True


def try_gemv(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor | None = None,
    block: int = 0,
    bias: torch.Tensor | None = None,
    fp32: bool = False,
) -> torch.Tensor | None:
    """None leaves the call to stock. `block` is the edge of a square of FP8 weights."""
    if x.shape[0] > MAX_TOKENS or weight.ndim != 2:
        return None
    square = [block, block] if block else None
    dtype = torch.float32 if fp32 else None
    return try_matrix(
        x, lambda: row_major(weight, x.dtype, scales, square), bias, dtype
    )


def try_gemv_to_fp32(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | None:
    """For callers outside a custom op."""
    return None if torch.compiler.is_compiling() else try_gemv(x, weight, fp32=True)


def try_matrix(
    x: torch.Tensor,
    recognise: Callable[[], Matrix],
    bias: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    token_scales: torch.Tensor | None = None,
) -> torch.Tensor | None:
    """`dtype` is the output's, if not that of `x`. Tokens in FP8 come with scales."""
    if x.shape[0] > MAX_TOKENS or not kernels:
        return None
    try:
        matrix = recognise()
    except Unsupported:
        return None
    kernel = kernels.get((matrix.stored, x.dtype, len(x)))
    if (
        kernel is None
        or dtype not in (None, kernel.dtype, torch.float32)
        or not _is_readable(x, matrix)
        or not _fits(bias, kernel.dtype, (matrix.stored.layout.rows,))
        or not _fits(token_scales, torch.float32, (), (1,), (1, 1), (len(x), 1))
    ):
        return None
    PATH.count("gemv")
    return kernel(matrix, x, bias, dtype == torch.float32, token_scales)


def _is_readable(x: torch.Tensor, matrix: Matrix) -> bool:
    """The tokens may be columns of a wider tensor, if each starts at 16 bytes."""
    return (
        x.shape[1:] == (matrix.stored.layout.columns,)
        and x.device == matrix.tensors.values.device
        and x.stride(1) == 1
        and (x.data_ptr() | x.stride(0) * x.itemsize) % 16 == 0
    )


def _fits(
    tensor: torch.Tensor | None, dtype: torch.dtype, *shapes: tuple[int, ...]
) -> bool:
    return tensor is None or (
        tensor.dtype == dtype and tensor.shape in shapes and tensor.is_contiguous()
    )


def unquantized(
    layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """In place of `cuda_unquantized_gemm`."""
    compiling = torch.compiler.is_compiling()
    # A module raises for an attribute that it lacks, which takes microseconds.
    if not (compiling or x.shape[0] <= MAX_TOKENS or "use_skinny_gemm" in vars(layer)):
        return torch.nn.functional.linear(x, layer.weight, bias)
    skinny = bias is None and x.ndim == 2 and getattr(layer, "use_skinny_gemm", False)
    return (_OP if compiling else _unquantized)(x, layer.weight, bias, skinny)


def _unquantized(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, skinny: bool
) -> torch.Tensor:
    if (output := try_gemv(x, weight, bias=bias)) is not None:
        return output
    if skinny and x.is_cuda:
        return torch.ops.vllm.cuda_skinny_unquantized_gemm(x, weight)
    # The compiled graph counts on these strides.
    return torch.nn.functional.linear(x, weight, bias).contiguous()


def _unquantized_source(x: str, weight: str, bias: str, skinny: str) -> str | None:
    if skinny == "True":
        return None
    return f"torch.nn.functional.linear({x}, {weight}, {bias})"


def _unquantized_fake(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, skinny: bool
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def to_fp32(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """In place of `torch.mm`, for a router's logits."""
    return (_FP32_OP if torch.compiler.is_compiling() else _to_fp32)(x, weight)


def _to_fp32(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if (output := try_gemv(x, weight, fp32=True)) is not None:
        return output
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def _to_fp32_source(x: str, weight: str) -> str:
    return f"torch.mm({x}, {weight}.T, out_dtype=torch.float32)"


def _to_fp32_fake(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)


def machete_mm(
    a: torch.Tensor,
    b_q: torch.Tensor,
    b_type: ScalarType,
    b_group_zeros: torch.Tensor | None,
    b_group_scales: torch.Tensor,
    b_group_size: int,
) -> torch.Tensor:
    """In place of vLLM's operator, for 4-bit weights."""
    run = _INT4_OP if torch.compiler.is_compiling() else _int4
    return run(a, b_q, b_group_scales, b_group_zeros, b_group_size)


def _int4(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    offsets: torch.Tensor | None,
    group: int,
) -> torch.Tensor:
    if x.shape[0] <= MAX_TOKENS:
        tensors = Tensors(weight, scales, offsets)
        if (output := try_matrix(x, lambda: machete(tensors, x.dtype))) is not None:
            return output
    stored = _UINT4B8 if offsets is None else _UINT4
    return torch.ops._C.machete_mm.default(
        x, weight, stored, None, scales, offsets, group, None, None, None
    )


def _int4_source(x: str, weight: str, scales: str, offsets: str, group: str) -> str:
    stored = _UINT4B8 if offsets == "None" else _UINT4
    return (
        f"torch.ops._C.machete_mm.default({x}, {weight}, {stored}, None, {scales}, "
        f"{offsets}, {group}, None, None, None)"
    )


def _int4_fake(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    offsets: torch.Tensor | None,
    group: int,
) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[1]))


direct_register_custom_op("linear_gemv", _unquantized, fake_impl=_unquantized_fake)
direct_register_custom_op("linear_gemv_fp32", _to_fp32, fake_impl=_to_fp32_fake)
direct_register_custom_op("linear_gemv_int4", _int4, fake_impl=_int4_fake)
_OP, _INT4_OP = torch.ops.vllm.linear_gemv, torch.ops.vllm.linear_gemv_int4
_FP32_OP = torch.ops.vllm.linear_gemv_fp32
