# SPDX-License-Identifier: Apache-2.0
"""Stand in for the GPU, so that checks and tests run vLLM's real code on a CPU.

Triton kernels, stock's and ours, run in Triton's interpreter. The few operators
that vLLM ships only as CUDA binaries are written out here in torch. Nothing in
this module is used when serving.
"""

import functools
import gc
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vllm_overlay.core import launch

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
}
_EXTENSIONS = ("vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch")
_BEFORE = {name: os.environ[name] for name in ENVIRONMENT if name in os.environ}
_FLOATS = {
    "fp8e4nv": torch.float8_e4m3fn,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}


@functools.cache
def emulate_gpu() -> None:
    """Call this before Triton or vLLM is imported."""
    os.environ.update(ENVIRONMENT)
    # By default the collector takes a seventh of the time of vLLM's imports.
    gc.set_threshold(100_000)
    interpret_triton()
    # With AMX, vLLM would call operators that only its CPU build has.
    torch.cpu._is_amx_tile_supported = lambda: False
    # Where there is a driver, they would load and define these operators again.
    sys.modules.update(dict.fromkeys(_EXTENSIONS))  # type: ignore[arg-type]
    for name, operator in (
        ("_C::silu_and_mul_per_block_quant", _silu_and_mul_per_block_quant),
        ("_moe_C::moe_sum", _moe_sum),
        ("_moe_C::moe_align_block_size", _moe_align_block_size),
    ):
        torch.library.custom_op(name, operator, mutates_args="unknown")


def real_environment() -> dict[str, str]:
    """For a separate run with the overlay, without what `emulate_gpu` has set."""
    variables = launch.environment().items()
    kept = {name: text for name, text in variables if name not in ENVIRONMENT}
    return kept | _BEFORE


def interpret_triton() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    interpreter._convert_float = _convert_float
    builder = interpreter.InterpreterBuilder
    builder.create_dot = _widening(builder.create_dot)
    builder.create_fmul = _rounding(_widening(builder.create_fmul))
    torch.library.impl("aten::bmm.dtype_out", "CPU", _bmm_widened)
    _patch_language_once(interpreter)


def _patch_language_once(interpreter: Any) -> None:
    """Swap in the interpreter's versions of `tl.*` once a launch.

    It would do that again for each helper that a kernel calls, in a third of its time.
    """
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes: dict[int, Any] = {}

    def patch_once(function: Any) -> Any:
        if (module := id(function.__globals__)) not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    def launch_afresh(*arguments: Any, **options: Any) -> Any:
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _convert_float(data: Any, source: Any, target: Any, _rounding: Any) -> Any:
    """Round to nearest, as a GPU does. The interpreter truncates, and loses NaN."""
    raw = torch.from_numpy(np.frombuffer(data.tobytes(), np.uint8).copy())
    values = raw.view(_FLOATS[source.name]).float()
    if target.is_fp8():
        values = values.clamp(-448, 448)
    converted = values.to(_FLOATS[target.name]).view(torch.uint8).numpy()
    return converted.view(f"uint{target.primitive_bitwidth}").reshape(data.shape)


def _rounding(product: Callable[..., Any]) -> Callable[..., Any]:
    """The product of BF16 operands is one too."""

    def rounded(builder: Any, a: Any, b: Any) -> Any:
        result = product(builder, a, b)
        if result.dtype == a.dtype:
            return result
        return type(a)(
            _convert_float(result.data, result.dtype, a.dtype, None), a.dtype
        )

    return rounded


def _widening(dot: Callable[..., Any]) -> Callable[..., Any]:
    """Multiply BF16 operands as numbers. The interpreter would multiply their bits."""
    import triton.language as tl

    def widen(operand: Any) -> Any:
        if operand.dtype != tl.bfloat16:
            return operand
        values = (operand.data.astype(np.uint32) << 16).view(np.float32)
        return type(operand)(values, tl.float32)

    return lambda builder, a, b, *rest: dot(builder, widen(a), widen(b), *rest)


def _bmm_widened(
    a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, *, out: torch.Tensor
) -> torch.Tensor:
    return torch.bmm(a.to(dtype), b.to(dtype), out=out)


def _silu_and_mul_per_block_quant(
    quantized: torch.Tensor,
    gate_up: torch.Tensor,
    scales: torch.Tensor,
    group_size: int,
    upper_bound: torch.Tensor | None,
    transposed: bool,
) -> None:
    assert upper_bound is None
    gate, up = gate_up.float().chunk(2, -1)
    groups = (torch.nn.functional.silu(gate) * up).unflatten(-1, (-1, group_size))
    scales.copy_((groups.abs().amax(-1) / 448).clamp(min=1 / (448 * 512)))
    quantized.copy_((groups / scales[..., None]).flatten(-2))


def _moe_sum(
    routes: torch.Tensor,
    total: torch.Tensor,
    ids: torch.Tensor | None,
    expert_map: torch.Tensor | None,
) -> None:
    values = routes.float()
    if ids is not None and expert_map is not None:
        local = (ids >= 0) & (expert_map[ids.long()] >= 0)
        values = values.where(local[..., None], 0)
    total.copy_(values.sum(1))


def _moe_align_block_size(
    ids: torch.Tensor,
    experts: int,
    block: int,
    sorted_routes: torch.Tensor,
    block_experts: torch.Tensor,
    padded_length: torch.Tensor,
    expert_map: torch.Tensor | None,
    scatter: torch.Tensor | None,
) -> None:
    assert scatter is None
    sorted_routes.fill_(ids.numel())
    block_experts.fill_(-1)
    blocks = 0
    for expert in range(experts):
        local = expert if expert_map is None else int(expert_map[expert])
        routes = (ids.flatten() == expert).nonzero().flatten()
        if local >= 0 and len(routes):
            needed = -(-len(routes) // block)
            sorted_routes[blocks * block :][: len(routes)] = routes
            block_experts[blocks : blocks + needed] = local
            blocks += needed
    padded_length.fill_(blocks * block)
