# SPDX-License-Identifier: Apache-2.0
"""The stream of MoE calls that benchmarks and calibration time."""

import os
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from unittest import mock

import torch

from vllm.model_executor.layers.fused_moe.dispatch.eligibility import why_not_layer
from vllm.model_executor.layers.fused_moe.dispatch.gemv import MAX_TOKENS
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.timing import capture
from vllm_overlay.suites.moe_dispatch.inputs import Batch, make_batch, make_weights
from vllm_overlay.suites.moe_dispatch.layer import Layer, make_layer
from vllm_overlay.suites.moe_dispatch.oracle import (
    accurate,
    as_accurate,
    reference,
    relative_error,
)
from vllm_overlay.suites.moe_dispatch.sizes import PREFILL_SIZES

# A call finds its weights cold, as in a deep model: calls take turns over the
# layers, each with routes of its own.
_LAYERS = 8
_CALLS = 32
_LARGE_CALLS = 8
_REPLAYS = 8


class Workload:
    """The same layers of class `experts` twice: stock, and under `backend`."""

    def __init__(
        self, shape: MoEShape, backend: str | None, experts: type = TritonExperts
    ) -> None:
        self.shape = shape
        weights = [make_weights(shape, "cuda", n) for n in range(_layer_count(shape))]
        self.stock = [make_layer(each, "upstream", experts=experts) for each in weights]
        # `verify` compiles what a size needs, and no other size is of interest.
        with mock.patch.dict(os.environ, VLLM_DEEP_GEMM_WARMUP="skip"):
            self.overlay = [
                make_layer(each, backend, experts=experts) for each in weights
            ]
        if backend and (reason := why_not_layer(self.stock[0].kernel, shape)):
            raise OverlayError(f"the GEMV cannot run {shape} here, because {reason}.")
        # Each size is a prefix of a longer batch, so a sweep computes few references.
        self._batches: dict[tuple[int, str], list[Batch]] = {}
        self._expected: dict[tuple[int, str], torch.Tensor] = {}

    def batches(self, num_tokens: int, route: str) -> list[Batch]:
        return [batch.head(num_tokens) for batch in self._whole(num_tokens, route)]

    def expected(self, num_tokens: int, route: str) -> torch.Tensor:
        """The FP32 output of the first layer, for the first of these batches."""
        key = (_length(num_tokens), route)
        if key not in self._expected:
            self._expected[key] = reference(self.stock[0].weights, self._whole(*key)[0])
        return self._expected[key][:num_tokens]

    def arms(self, batches: list[Batch]) -> list[list[Callable[[], object]]]:
        """The calls to time: stock's, then the overlay's."""
        return [
            [partial(layers[n % len(layers)], batch) for n, batch in enumerate(batches)]
            for layers in (self.stock, self.overlay)
        ]

    def weight_bytes(self, batches: list[Batch]) -> float:
        """What a call must read: once each, the experts that it touches."""
        touched = statistics.mean(batch.topk_ids.unique().numel() for batch in batches)
        return touched * 3 * self.shape.intermediate * self.shape.hidden

    def verify(
        self, batch: Batch, expected: torch.Tensor | None = None, eager: bool = False
    ) -> str:
        """Check the overlay's output, and name the path that computed it."""
        stock, overlay = self.stock[0], self.overlay[0]
        gemvs, deep_gemms = overlay.gemv_calls, overlay.deep_gemm_calls
        output = (_repeated if eager else _replayed)(overlay, batch)
        stock_output = stock(batch)
        if expected is None:
            expected = reference(stock.weights, batch)
        errors = (relative_error(x, expected) for x in (output, stock_output))
        if overlay.gemv_calls > gemvs:
            path, correct = "gemv", accurate(*errors)
        elif eager and overlay.deep_gemm_calls > deep_gemms:
            path, correct = "deepgemm", as_accurate(*errors)
        else:
            path, correct = "stock", torch.equal(output, stock_output)
        if not correct:
            raise OverlayError(
                f"the {path} path is wrong for {self.shape} at M={len(output)}. Serve "
                "with VLLM_OVERLAY_MOE_BACKEND=upstream, and report this."
            )
        return path

    def _whole(self, num_tokens: int, route: str) -> list[Batch]:
        length = _length(num_tokens)
        if (length, route) not in self._batches:
            weights = self.stock[0].weights
            # One input, which stays in the L2, as when a model has just made it.
            shared = make_batch(weights, length).hidden_states
            self._batches[length, route] = [
                replace(
                    make_batch(weights, length, route, seed=n), hidden_states=shared
                )
                for n in range(_CALLS if length <= MAX_TOKENS else _LARGE_CALLS)
            ]
        return self._batches[length, route]


def _length(num_tokens: int) -> int:
    if num_tokens <= MAX_TOKENS:
        return MAX_TOKENS
    return max(num_tokens, PREFILL_SIZES[-1])


def _layer_count(shape: MoEShape) -> int:
    """As many as fit in half the free memory. Those that do not, dwarf the L2."""
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    size = 3 * shape.experts * shape.intermediate * shape.hidden
    if 2 * size > free:
        raise OverlayError(
            f"measuring {shape} takes {2 * size / 2**30:.1f} GiB, and the GPU has "
            f"{free / 2**30:.1f} free. Use an idle GPU, through CUDA_VISIBLE_DEVICES."
        )
    return int(min(_LAYERS, free // (2 * size)))


def _replayed(layer: Layer, batch: Batch) -> torch.Tensor:
    """Return a captured call's output, or NaN unless every replay repeats it."""
    graph, (output,) = capture([partial(layer, batch)])
    replays = []
    for _ in range(_REPLAYS):
        output.fill_(torch.nan)
        graph.replay()
        replays.append(output.clone())
    return _if_all_equal(replays)


def _repeated(layer: Layer, batch: Batch) -> torch.Tensor:
    """The same for eager calls."""
    return _if_all_equal([layer(batch) for _ in range(_REPLAYS)])


def _if_all_equal(outputs: list[torch.Tensor]) -> torch.Tensor:
    first = outputs[0]
    repeatable = all(torch.equal(output, first) for output in outputs)
    return first if repeatable else first.fill_(torch.nan)
