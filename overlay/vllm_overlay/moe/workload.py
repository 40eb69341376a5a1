# SPDX-License-Identifier: Apache-2.0
"""The decode-like stream of MoE calls that benchmarks and calibration time."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from vllm.model_executor.layers.fused_moe.dispatch.eligibility import why_not_layer
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm_overlay.bench.timing import capture
from vllm_overlay.errors import OverlayError
from vllm_overlay.moe.inputs import Batch, make_batch, make_weights
from vllm_overlay.moe.layer import Layer, make_layer
from vllm_overlay.moe.oracle import accurate, reference, relative_error

# A call finds its weights cold, as in a deep model: calls take turns over the
# layers, each with routes of its own.
_LAYERS = 8
_CALLS = 32
_REPLAYS = 8


class Workload:
    """The same layers twice: on stock kernels, and under `backend`."""

    def __init__(self, shape: MoEShape, backend: str | None) -> None:
        self.shape = shape
        weights = [make_weights(shape, "cuda", n) for n in range(_layer_count(shape))]
        self.stock = [make_layer(each, "upstream") for each in weights]
        self.overlay = [make_layer(each, backend) for each in weights]
        if backend and (reason := why_not_layer(self.stock[0].kernel, shape)):
            raise OverlayError(f"the GEMV cannot run {shape} here, because {reason}.")

    def batches(self, num_tokens: int, route: str) -> list[Batch]:
        weights = self.stock[0].weights
        batches = [
            make_batch(weights, num_tokens, route, seed=n) for n in range(_CALLS)
        ]
        # One input, which stays in the L2, as it does when a model has just made it.
        shared = batches[0].hidden_states
        return [replace(batch, hidden_states=shared) for batch in batches]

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

    def verify(self, batch: Batch) -> str:
        """Check the overlay's captured output, and name the path that computed it."""
        stock, overlay = self.stock[0], self.overlay[0]
        before = overlay.gemv_calls
        output = _replayed(overlay, batch)
        stock_output = stock(batch)
        if overlay.gemv_calls == before:
            path, correct = "stock", torch.equal(output, stock_output)
        else:
            expected = reference(stock.weights, batch)
            errors = (relative_error(x, expected) for x in (output, stock_output))
            path, correct = "gemv", accurate(*errors)
        if not correct:
            raise OverlayError(
                f"the {path} path is wrong for {self.shape} at M={len(output)}. Serve "
                "with VLLM_OVERLAY_MOE_BACKEND=upstream, and report this."
            )
        return path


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
    repeatable = all(torch.equal(replay, replays[0]) for replay in replays)
    return replays[0] if repeatable else output.fill_(torch.nan)
