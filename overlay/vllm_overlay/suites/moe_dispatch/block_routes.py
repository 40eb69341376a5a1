# SPDX-License-Identifier: Apache-2.0
"""Make the fused block show its routing: expert n writes its weight to column n."""

import torch

from vllm.model_executor.kernels.gemv.backends import row_major
from vllm.model_executor.layers.fused_moe.dispatch.block import launch
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import Mlp, Parts, Router
from vllm.utils.math_utils import round_up
from vllm_overlay.harness.cpu_cuda import kernels_on

_WIDTH = 64
# Its sigmoid is exactly 1.
_GATE = 32


def shares(
    router: Router,
    tokens: int,
    device: str,
    expert_map: torch.Tensor | None = None,
    **inputs: torch.Tensor,
) -> torch.Tensor:
    """Each token's weight for each of this rank's experts. `inputs` are a `Call`'s."""
    total, dtype = router.kind.experts, torch.bfloat16
    experts = total if expert_map is None else int(expert_map.max()) + 1
    hidden = round_up(experts, _WIDTH)
    up = torch.zeros(experts, 2 * _WIDTH, hidden, dtype=dtype, device=device)
    up[:, 0, 0], up[:, _WIDTH, 0] = _GATE, 1 / _GATE
    down = up.new_zeros(experts, hidden, _WIDTH)
    down[:, :, 0] = torch.eye(experts, hidden)
    mlp = Mlp(_WIDTH, row_major(up, dtype), row_major(down, dtype))
    parts = Parts(dtype, hidden, router, mlp, expert_map=expert_map)
    call = launch.Call(up.new_ones(tokens, hidden), **inputs)
    with kernels_on(device) as card:
        source = launch.source_for(parts.kind, tokens, card)
        return launch.run_block(source, parts, call)[1][:, :experts].float()
