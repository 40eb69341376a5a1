# SPDX-License-Identifier: Apache-2.0
"""Run large eager calls on vLLM's contiguous DeepGEMM, beside the Triton backend."""

from collections.abc import Iterator

import torch

import vllm.envs as envs
import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.deep_gemm_utils import (
    compute_aligned_M_and_alignment,
)
from vllm.model_executor.layers.fused_moe.dispatch.shape import SCALE_BLOCK, MoEShape
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.v1.worker.workspace import current_workspace_manager

# For each kind of layer, the sizes whose kernels this process has compiled.
_warm: dict[tuple[object, ...], int] = {}


class MoEDeepGemm:
    """A second kernel for one layer, on the very weights and scales of the first.

    On Hopper DeepGEMM takes FP32 block scales as they are, so nothing is converted.
    """

    def __init__(self, stock: mk.FusedMoEKernel, shape: MoEShape, sizes: range) -> None:
        self.shape = shape
        self.sizes = sizes
        self._stock = stock.impl
        # Not TritonOrDeepGemmExperts, which runs Triton for N up to 512.
        self._own = mk.FusedMoEKernelModularImpl(
            MoEPrepareAndFinalizeNoDPEPModular(),
            DeepGemmExperts(stock.moe_config, stock.fused_experts.quant_config),
        )
        self._skip_warm_up = envs.VLLM_DEEP_GEMM_WARMUP == "skip"

    def __call__(
        self,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
    ) -> torch.Tensor:
        return self._own.apply(hidden_states, w1, w2, topk_ids, topk_weights)

    def prepare(
        self,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
    ) -> None:
        """Get both kernels ready for every call up to the size of this one.

        vLLM's profile run is the largest call, so the work is done there: before the
        workspace is locked, and in time to be left out of the KV cache's budget.
        """
        if current_workspace_manager().is_locked():
            return
        num_tokens = hidden_states.shape[0]
        largest = min(num_tokens, self.sizes[-1])
        # A call reserves for the kernel that runs it. Later ones may need the other.
        if num_tokens in self.sizes:
            self._reserve(self._stock, hidden_states, num_tokens)
        else:
            self._reserve(self._own, hidden_states, largest)

        clamp = self._own.fused_experts.gemm1_clamp_limit
        kind = (self.shape, self.sizes.start, topk_ids.dtype, clamp is None)
        first = _warm.get(kind, self.sizes.start)
        if self._skip_warm_up or first > largest:
            return
        for m in warm_up_sizes(self.shape, range(first, largest + 1)):
            self(hidden_states[:m], w1, w2, topk_weights[:m], topk_ids[:m])
        _warm[kind] = largest + 1

    def _reserve(
        self, kernel: mk.FusedMoEKernelModularImpl, like: torch.Tensor, num_tokens: int
    ) -> None:
        experts, rows, columns = self.shape.w1
        kernel._allocate_buffers(
            like.dtype,
            like.device,
            M_chunk=num_tokens,
            M_full=num_tokens,
            N=rows,
            K=columns,
            top_k=self.shape.top_k,
            global_num_experts=experts,
            local_num_experts=experts,
            expert_tokens_meta=None,
            activation=MoEActivation.SILU,
        )


def warm_up_sizes(shape: MoEShape, sizes: range) -> Iterator[int]:
    """Enough of `sizes` to reach every kernel that any of them compiles.

    DeepGEMM picks its kernels by the padded row count. The Triton kernels around it
    are specialised on M modulo 16, and up to 1024 routes on their number.
    """
    every_size_until = max(sizes.start, 1024 // shape.top_k) + 16
    previous = None
    for m in sizes:
        rows = compute_aligned_M_and_alignment(
            m, shape.top_k, shape.experts, SCALE_BLOCK, None
        )
        if m <= every_size_until or rows != previous:
            yield m
        previous = rows
