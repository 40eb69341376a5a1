# SPDX-License-Identifier: Apache-2.0
"""Run a layer's shared expert on the GEMV, for calls of one token.

vLLM runs the shared expert on a second stream, in five launches or more. The routed
experts take two launches on the GEMV, so the layer would wait for that stream.
"""

from functools import cache, partial

import torch

from vllm.model_executor.layers.fused_moe.dispatch.bypassed import module_parts
from vllm.model_executor.layers.fused_moe.dispatch.eligibility import (
    is_one_token,
    why_not_shared,
)
from vllm.model_executor.layers.fused_moe.dispatch.gemv import compile_gemv, moe_gemv
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.overlay.paths.moe_dispatch import PATH
from vllm.overlay.watch import Verdict


@cache
def _only_route(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The router weight and the expert id of a layer with one expert.

    Captured CUDA graphs point at them, so they last as long as the process.
    """
    weight = torch.ones((1, 1), dtype=torch.float32, device=device)
    return weight, torch.zeros_like(weight, dtype=torch.int32)


class SharedGemv:
    """Computes `mlp.forward` with the MoE GEMV.

    The kernels see the MLP as a MoE layer that has one expert, to which the token is
    routed with a weight of 1.
    """

    def __init__(self, mlp: torch.nn.Module, dtype: torch.dtype) -> None:
        self.mlp, self.dtype = mlp, dtype
        hidden, intermediate = mlp.down_proj.weight.shape
        self.shape = MoEShape(1, intermediate, hidden, 1)
        self._weight, self._id = _only_route(mlp.down_proj.weight.device)
        self.calls = 0
        self._verdict = Verdict(
            partial(module_parts, mlp), partial(why_not_shared, mlp)
        )

    def __call__(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if not is_one_token(hidden_states, self.shape, self.dtype):
            return self.mlp(hidden_states)
        if reason := self._verdict.reason():
            PATH.report("stock shared expert", reason)
            return self.mlp(hidden_states)
        self.calls += 1
        PATH.count("shared")
        gate_up, down = self.mlp.gate_up_proj, self.mlp.down_proj
        output = moe_gemv(
            self.shape,
            hidden_states,
            gate_up.weight,
            gate_up.weight_scale_inv,
            down.weight,
            down.weight_scale_inv,
            self._weight,
            self._id,
            clamp_limit=None,
        )
        if (gate := getattr(self.mlp, "expert_gate", None)) is not None:
            output *= gate(hidden_states)[0].sigmoid()
        return output


def shared_gemv(mlp: torch.nn.Module, dtype: torch.dtype) -> SharedGemv | None:
    """Call this once the weights are loaded, and before any request: it compiles."""
    if reason := why_not_shared(mlp):
        PATH.report("stock shared expert", reason)
        return None
    gemv = SharedGemv(mlp, dtype)
    if mlp.down_proj.weight.is_cuda:
        compile_gemv(gemv.shape, 1, dtype, torch.int32)
    PATH.report("GEMV for the shared expert at M=1", route="shared")
    return gemv
