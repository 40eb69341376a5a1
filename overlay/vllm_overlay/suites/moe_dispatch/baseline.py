# SPDX-License-Identifier: Apache-2.0
"""Which of vLLM's backends a measurement compares with: the one that a server runs."""

from vllm.model_executor.layers.fused_moe.dispatch.eligibility import why_not_backend
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.overlay.device import current_device
from vllm_overlay.suites.moe_dispatch.layer import chosen_experts


def baseline(shape: MoEShape, moe_backend: str) -> type | None:
    """vLLM's experts class, or None, with a message, if it has no fast path."""
    experts = chosen_experts(shape, moe_backend)
    if (reason := why_not_backend(experts, current_device())) is None:
        return experts
    print(
        f"{shape}: nothing to gain, because {reason}, whose weights the GEMV cannot "
        "read. If you serve with --moe-backend triton, give that option here too."
    )
    return None
