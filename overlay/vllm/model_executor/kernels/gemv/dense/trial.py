# SPDX-License-Identifier: Apache-2.0
"""Check and time a kind of layer's kernels against stock, on its own weights."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from vllm.model_executor.kernels.gemv.dense.hooks import MAX_TOKENS
from vllm.model_executor.kernels.gemv.dense.kernel import Kernel
from vllm.model_executor.kernels.gemv.dense.kinds import AnyLayer, Kind
from vllm.model_executor.kernels.gemv.requirements import (
    ERROR_RATIO,
    ROUNDING,
    STOCK_ERROR,
)
from vllm.overlay.fast_path import Checks, predicate
from vllm.overlay.timing import sample_in_graphs

SIZES = (1, 2, 4, MAX_TOKENS)
_CALLS, _ROUNDS = 8, 9


def random_tokens(kind: Kind, layer: AnyLayer, count: int) -> torch.Tensor:
    device = layer.matrix.tensors.values.device
    random = torch.Generator(device).manual_seed(0)
    shape = count, max(kind.groups, 1) * kind.stored.layout.columns
    return torch.randn(shape, generator=random, device=device, dtype=kind.dtype)


@predicate
def why_not_accurate(kind: Kind, layer: AnyLayer, kernels: list[Kernel]) -> Checks:
    x = random_tokens(kind, layer, MAX_TOKENS)
    expected = layer.exact(x).double()

    def error(output: torch.Tensor) -> float:
        return float((output - expected).norm() / expected.norm().clamp(min=1e-30))

    stock = error(layer.stock(x))
    yield (
        not stock <= STOCK_ERROR,
        "vLLM's kernel does not give what the weights' layout implies",
    )
    for kernel in kernels:
        yield (
            not error(layer.gemv(kernel, x)) <= ERROR_RATIO * stock + ROUNDING,
            "it is further from FP32 than vLLM's kernel",
        )


def microseconds(
    kind: Kind, layers: list[AnyLayer], kernels: list[Kernel], tokens: int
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
    spacer, *times = map(min, sample_in_graphs(calls, _ROUNDS))
    return [each - spacer for each in times]
