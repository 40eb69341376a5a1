# SPDX-License-Identifier: Apache-2.0
"""Check and time a kind of layer's kernels against stock, on its own weights."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from vllm.model_executor.kernels.gemv.dense.hooks import MAX_TOKENS
from vllm.model_executor.kernels.gemv.dense.kernel import Kernel
from vllm.model_executor.kernels.gemv.dense.kinds import (
    AnyLayer,
    Kind,
    has_reordered_bias,
)
from vllm.model_executor.kernels.gemv.requirements import (
    ERROR_RATIO,
    ROUNDING,
    STOCK_ERROR,
)
from vllm.overlay.fast_path import Checks, predicate
from vllm.overlay.timing import Stopwatch, sample_in_graphs

SIZES = (1, 2, 4, MAX_TOKENS)
_CALLS, _ROUNDS = 8, 9


def random_tokens(kind: Kind, layer: AnyLayer, count: int) -> torch.Tensor:
    device = layer.matrix.tensors.values.device
    random = torch.Generator(device).manual_seed(0)
    shape = count, max(kind.groups, 1) * kind.stored.layout.columns
    return torch.randn(shape, generator=random, device=device, dtype=kind.dtype)


def _error(output: torch.Tensor, expected: torch.Tensor) -> float:
    expected = expected.double()
    return float((output - expected).norm() / expected.norm().clamp(min=1e-30))


@predicate
def why_not_accurate(kind: Kind, layer: AnyLayer, kernels: list[Kernel]) -> Checks:
    x = random_tokens(kind, layer, MAX_TOKENS)
    exact = layer.exact(x)
    stock = _error(layer.stock(x), exact)
    yield (
        not stock <= STOCK_ERROR,
        "vLLM's kernel does not give what the weights' layout implies",
    )
    for kernel in kernels:
        yield (
            not _error(layer.gemv(kernel, x), exact) <= ERROR_RATIO * stock + ROUNDING,
            "it is further from FP32 than vLLM's kernel",
        )
    if has_reordered_bias(layer):
        # With no product beside it, even a small bias shows.
        zeros, bias = torch.zeros_like(x), layer.module.bias
        added = layer.stock(zeros, bias)
        yield (
            not _error(layer.gemv(kernels[0], zeros, bias), added) <= ROUNDING,
            "vLLM's kernel reads the bias in another order",
        )


def microseconds(
    kind: Kind,
    layers: list[AnyLayer],
    kernels: list[Kernel],
    tokens: int,
    stopwatch: Stopwatch,
) -> list[float]:
    """Stock's and then each kernel's, in the fastest round, less the spacer's.

    In a step, other kernels lie between the layers, and ours overlap those less than
    they would each other. So a small one precedes each call.
    """
    layers, x = layers[:_CALLS], random_tokens(kind, layers[0], tokens)

    def spaced(call: Callable[[torch.Tensor], object]) -> None:
        call(x.neg_())

    arms: list[Sequence[Callable[[torch.Tensor], object]]] = [
        [lambda _: None] * len(layers),
        [layer.stock for layer in layers],
    ]
    for kernel in kernels:
        arms.append([partial(layer.gemv, kernel) for layer in layers])
    calls = [[partial(spaced, call) for call in arm] for arm in arms]
    return stopwatch.fastest(partial(sample_in_graphs, calls, _ROUNDS), True)
