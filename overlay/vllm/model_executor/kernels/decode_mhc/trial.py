# SPDX-License-Identifier: Apache-2.0
"""Seeded inputs, and a result's distance from vLLM's reference in torch."""

from collections.abc import Sequence

import torch

from vllm.model_executor.kernels.decode_mhc.launch import (
    PROJECTIONS,
    STREAMS,
    Constants,
    Inputs,
)
from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_torch

# DeepSeek-V4's.
CONSTANTS = Constants(1e-6, 1e-6, 1e-6, 2.0, 20, 1e-6)
# Rounding the collapsed streams to BF16 before and after the norm gives 0.003.
TOLERANCE = 0.006


def random_inputs(tokens: int, hidden: int, device: torch.device | str) -> Inputs:
    random = torch.Generator(device).manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random, device=device, dtype=torch.float32)

    return Inputs(
        draw(tokens, hidden).bfloat16(),
        draw(tokens, STREAMS, hidden).bfloat16(),
        draw(tokens, STREAMS, 1).sigmoid(),
        draw(tokens, STREAMS, STREAMS).softmax(2),
        draw(PROJECTIONS, STREAMS * hidden) / (STREAMS * hidden) ** 0.5,
        0.5 + draw(3).abs(),
        draw(PROJECTIONS),
        draw(hidden).bfloat16(),
    )


def error(
    outputs: Sequence[torch.Tensor], inputs: Inputs, constants: Constants = CONSTANTS
) -> float:
    """The largest of the four outputs' relative errors. It is NaN if any is."""
    residual = mhc_post_torch(*inputs[:4])
    post, matrix, collapsed = mhc_pre_torch(residual, *inputs[4:7], *constants[:5])
    norm = inputs.norm.float()
    normed = torch.rms_norm(collapsed.float(), norm.shape, norm, constants.norm_eps)
    errors = [
        (output.float() - expected).norm() / expected.float().norm()
        for output, expected in zip(
            outputs, (residual, post, matrix, normed), strict=True
        )
    ]
    return float(torch.stack(errors).max())
