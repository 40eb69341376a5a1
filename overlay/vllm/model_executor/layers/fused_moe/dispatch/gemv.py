# SPDX-License-Identifier: Apache-2.0
"""Launch the MoE GEMV kernels, and register them with vLLM's JIT warm-up."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from vllm.model_executor.layers.fused_moe.dispatch.gemv_kernels import (
    moe_gemv_down,
    moe_gemv_gate_up,
)
from vllm.model_executor.layers.fused_moe.dispatch.gemv_tiles import (
    Tile,
    down_tile,
    gate_up_tile,
)
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.overlay.device import current_device
from vllm.overlay.warmup import Build, WarmUp

# The GEMV reads an expert once for each token that chose it, so it has lost to a
# grouped GEMM long before this.
MAX_TOKENS = 64
ID_DTYPES = (torch.int32, torch.int64)
# Also for FP16 models: it has FP32's range, so silu(gate) * up cannot overflow.
_INTERMEDIATE = torch.bfloat16


@dataclass(frozen=True)
class Launch:
    """One kernel with its compile-time arguments and options."""

    kernel: Any
    grid: tuple[int, int]
    options: dict[str, Any]


def launches(shape: MoEShape, num_tokens: int, use_pdl: bool) -> tuple[Launch, Launch]:
    def options(tile: Tile) -> dict[str, Any]:
        return {
            "E": shape.experts,
            "N": shape.intermediate,
            "K": shape.hidden,
            "TOP_K": shape.top_k,
            "ROWS": tile.rows,
            "THREADS": tile.threads,
            "USE_PDL": use_pdl,
            "launch_pdl": use_pdl,
            "num_warps": tile.warps,
            "maxnreg": tile.max_registers,
        }

    first, second = gate_up_tile(shape, num_tokens), down_tile(shape, num_tokens)
    return (
        Launch(
            moe_gemv_gate_up,
            (shape.intermediate // first.rows, num_tokens * shape.top_k),
            options(first),
        ),
        Launch(
            moe_gemv_down,
            (shape.hidden // second.rows, num_tokens),
            options(second) | {"PRELOAD": second.preload},
        ),
    )


class MoEGemv(WarmUp):
    """A whole MoE layer in two launches. Inputs must have passed `eligibility`."""

    def __call__(
        self,
        shape: MoEShape,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w1_scale: torch.Tensor,
        w2: torch.Tensor,
        w2_scale: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        clamp_limit: float | None,
    ) -> torch.Tensor:
        num_tokens = hidden_states.shape[0]
        gate_up, down = launches(shape, num_tokens, current_device().has_pdl)
        # Allocated on each call: shared experts and microbatches run on other
        # streams, where a shared buffer would race.
        activations = hidden_states.new_empty(
            (num_tokens * shape.top_k, shape.intermediate), dtype=_INTERMEDIATE
        )
        output = torch.empty_like(hidden_states)
        limit = math.inf if clamp_limit is None else float(clamp_limit)
        gate_up.kernel[gate_up.grid](
            hidden_states, w1, w1_scale, topk_ids, activations, limit, **gate_up.options
        )
        down.kernel[down.grid](
            activations, w2, w2_scale, topk_ids, topk_weights, output, **down.options
        )
        return output

    def builds(self, *arguments: Any) -> Iterator[Build]:
        shape, max_tokens, dtype = arguments
        for num_tokens in _one_size_per_tiling(shape, max_tokens):
            for id_dtype in ID_DTYPES:
                yield Build(compile_gemv, (shape, num_tokens, dtype, id_dtype))


def compile_gemv(
    shape: MoEShape, num_tokens: int, dtype: torch.dtype, id_dtype: torch.dtype
) -> None:
    gate_up, down = launches(shape, num_tokens, current_device().has_pdl)
    # Triton takes a dtype in place of an aligned tensor.
    shared = (torch.float8_e4m3fn, torch.float32, id_dtype)
    for launch, arguments in (
        (gate_up, (dtype, *shared, _INTERMEDIATE, math.inf)),
        (down, (_INTERMEDIATE, *shared, torch.float32, dtype)),
    ):
        launch.kernel.warmup(*arguments, grid=launch.grid, **launch.options)


def _one_size_per_tiling(shape: MoEShape, max_tokens: int) -> Iterator[int]:
    sizes = range(1, max_tokens + 1)
    yield from {
        (gate_up_tile(shape, m), down_tile(shape, m)): m for m in sizes
    }.values()


moe_gemv = MoEGemv()
