# SPDX-License-Identifier: Apache-2.0
"""Seeded inputs for the small kernels, and their outputs beside stock's and FP32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import silu

from vllm.model_executor.kernels.fusions import ops
from vllm.model_executor.kernels.fusions.launch import Rope, Small
from vllm.model_executor.kernels.gemv.norm import RmsNorm
from vllm.overlay.tunable import Outputs

_POSITIONS = 50


def random_norm(
    tokens: int, columns: int, dtype: torch.dtype, device: torch.device | str
) -> RmsNorm:
    random = torch.Generator().manual_seed(0)
    x, addend, residual = torch.randn(3, tokens, columns, generator=random).to(
        device, dtype
    )
    weight = torch.randn(columns, generator=random).to(device, dtype)
    return RmsNorm.of(x, addend, residual, weight, 0.5, 1.0)


def random_rope(
    tokens: int,
    dtype: torch.dtype,
    device: torch.device | str,
    size: int = 128,
    rotated: int = 64,
) -> Rope:
    """Five query heads and two key heads, which are columns of one tensor."""
    random = torch.Generator().manual_seed(0)

    def values(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random).to(device, dtype)

    positions = torch.randint(_POSITIONS, (tokens,), generator=random).to(device)
    queries, keys = values(tokens, 7 * size).split([5 * size, 2 * size], 1)
    tensors = queries, keys, values(_POSITIONS, rotated), values(size), values(size)
    return Rope(positions, *tensors, None, size, True, 0.5, 0.0)


def exact_rope(rope: Rope) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM's torch code in FP32, which leaves the queries unquantised."""

    def widened(each: Any) -> Any:
        if not torch.is_tensor(each):
            return each
        return each.cpu().float() if each.is_floating_point() else each.cpu()

    wide = map(widened, rope._replace(query_scale=None))
    queries, keys = ops.stock_rope(Rope._make(wide))
    return queries.to(rope.queries.device), keys.to(rope.queries.device)


def outputs(kernels: Small, device: torch.device | str) -> Iterator[Outputs]:
    norm = random_norm(3, 2880, kernels.dtype, device)
    kernels.normalize(norm)
    stock = ops.stock_norm(*norm[:4], norm.epsilon, norm.offset)
    ours = torch.stack([norm.normed, norm.summed])
    yield Outputs(torch.stack(norm.exact()), torch.stack(stock), [ours])
    gates, values = norm.x.chunk(2, 1)
    fp32, stock = silu(gates.float()) * values, silu(gates) * values
    yield Outputs(fp32, stock, [kernels.activate(norm.x)])
    for is_neox in (True, False):
        rope = random_rope(3, kernels.dtype, device)._replace(is_neox=is_neox)
        results = exact_rope(rope), ops.stock_rope(rope), kernels.rotate(rope)
        fp32, stocks, own = (torch.cat(each, 1) for each in results)
        yield Outputs(fp32, stocks, [own])
