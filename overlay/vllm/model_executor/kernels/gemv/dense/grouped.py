# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4's first output projection, where each group of heads has its own rows."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch

from vllm.model_executor.kernels.gemv.backends import row_major
from vllm.model_executor.kernels.gemv.dense.hooks import MAX_TOKENS
from vllm.model_executor.kernels.gemv.matrix import Matrix, Stored
from vllm.overlay.paths.linear_gemv import PATH
from vllm.overlay.reasons import Unsupported, refuse_if

if TYPE_CHECKING:
    from vllm.model_executor.kernels.gemv.linear_kernel import Kernel
    from vllm.models.deepseek_v4.common.grouped_wo_a import DeepseekV4GroupedWoA

_BLOCK = 128
# The dimensions of a head that RoPE leaves alone, and those that it turns.
_PLAIN, _TURNED = 448, 64
# By layout, number of groups and number of tokens. The tuner fills it.
kernels: dict[tuple[Stored, int, int], "Kernel"] = {}


def try_grouped(
    layer: "DeepseekV4GroupedWoA",
    heads: object,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    plain: int,
    turned: int,
) -> torch.Tensor | None:
    """What `grouped_forward` returns, or None to leave the call to stock."""
    if not kernels or torch.compiler.is_compiling():
        return None
    # An attention kernel may have quantised them already.
    if not isinstance(heads, torch.Tensor) or heads.shape[0] > MAX_TOKENS:
        return None
    try:
        matrix = grouped_weights(layer)
    except Unsupported:
        return None
    groups = layer.n_local_groups
    kernel = kernels.get((matrix.stored, groups, len(heads)))
    columns = heads.shape[1:].numel()
    if kernel is None or columns != groups * matrix.stored.layout.columns:
        return None
    PATH.count("grouped")
    return kernel(matrix, _turn_back(layer, heads, positions, cos_sin, plain, turned))


def grouped_weights(layer: "DeepseekV4GroupedWoA") -> Matrix:
    """The groups' matrices, one above the other."""
    weight = layer.weight
    scales = getattr(layer, "weight_scale", getattr(layer, "weight_scale_inv", None))
    refuse_if(
        weight.shape[:-2] != (layer.n_local_groups,)
        or weight.shape[1] % _BLOCK
        or not weight.is_contiguous()
        or getattr(scales, "dtype", None) != torch.float32,
        "the grouped projection is not a stack of block-FP8 matrices",
    )
    return row_major(weight.flatten(0, 1), torch.bfloat16, scales, [_BLOCK, _BLOCK])


def _turn_back(
    layer: "DeepseekV4GroupedWoA",
    heads: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    plain: int,
    turned: int,
) -> torch.Tensor:
    groups = layer.n_local_groups
    return layer.grouped_input(
        heads,
        positions,
        cos_sin,
        n_groups=groups,
        heads_per_group=heads.shape[1] // groups,
        nope_dim=plain,
        rope_dim=turned,
    )


class GroupedLayer:
    """As `kinds.Layer`. Both arms undo a RoPE, here by an angle of 0."""

    def __init__(self, module: "DeepseekV4GroupedWoA") -> None:
        self.module, self.matrix = module, grouped_weights(module)
        self.groups: int = module.n_local_groups

    def stock(self, x: torch.Tensor) -> torch.Tensor:
        from vllm.models.deepseek_v4.nvidia.ops.o_proj import compute_fp8_einsum_recipe

        heads, positions, cos_sin = self._rope_inputs(x)
        recipe, aligned = compute_fp8_einsum_recipe()
        return self.module.grouped_forward(
            heads,
            positions,
            cos_sin,
            n_groups=self.groups,
            heads_per_group=heads.shape[1] // self.groups,
            nope_dim=_PLAIN,
            rope_dim=_TURNED,
            o_lora_rank=self.module.weight.shape[1],
            einsum_recipe=recipe,
            tma_aligned_scales=aligned,
        ).flatten(1)

    def gemv(self, kernel: "Kernel", x: torch.Tensor) -> torch.Tensor:
        groups = _turn_back(self.module, *self._rope_inputs(x), _PLAIN, _TURNED)
        return kernel(self.matrix, groups).flatten(1)

    def exact(self, x: torch.Tensor) -> torch.Tensor:
        groups = self.groups
        # Each group's input with all the rows, so that the weights are decoded once.
        every = self.matrix.apply(x.float().reshape(len(x) * groups, -1))
        return every.view(len(x), groups, groups, -1).diagonal(0, 1, 2).mT.flatten(1)

    def _rope_inputs(
        self, x: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        positions, cos_sin = self._no_angle
        return x.unflatten(1, (-1, _PLAIN + _TURNED)), positions[: len(x)], cos_sin

    @cached_property
    def _no_angle(self) -> tuple[torch.Tensor, torch.Tensor]:
        with self.module.weight.device:
            cos_sin = (torch.arange(_TURNED) < _TURNED // 2).float()[None]
            return torch.zeros(MAX_TOKENS, dtype=torch.int64), cos_sin
