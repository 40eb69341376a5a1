# SPDX-License-Identifier: Apache-2.0
"""A call's tensors, what the kernels ask of them, and the two launches."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm.overlay.reasons import Checks, predicate

STREAMS, PROJECTIONS = 4, 24
_COLUMNS = 64


class Inputs(NamedTuple):
    """In the order of vLLM's `mhc_fused_post_pre_tilelang`, and then the norm's."""

    x: torch.Tensor
    residual: torch.Tensor
    post: torch.Tensor
    matrix: torch.Tensor
    projection: torch.Tensor
    scales: torch.Tensor
    biases: torch.Tensor
    norm: torch.Tensor


class Constants(NamedTuple):
    """Likewise."""

    rms_eps: float
    collapse_eps: float
    sinkhorn_eps: float
    post_scale: float
    iterations: int
    norm_eps: float


class Outputs(NamedTuple):
    new_residual: torch.Tensor
    new_post: torch.Tensor
    new_matrix: torch.Tensor
    input: torch.Tensor


@dataclass(frozen=True)
class Mhc(Kernels):
    file = Path(__file__).with_name("kernels.cuh")
    hidden: int

    def constants(self) -> dict[str, object]:
        return {"kHidden": self.hidden}

    def __str__(self) -> str:
        return f"a hidden size of {self.hidden}"


@predicate
def why_not_shape(projection: torch.Size) -> Checks:
    yield len(projection) != 2 or projection[0] != PROJECTIONS, "it has not 4 streams"
    hidden = projection[1] // STREAMS
    # A block has a thread for every eight columns, and one more warp.
    yield (
        hidden % 256 or hidden >= 8192,
        "the hidden size is not a multiple of 256 below 8192",
    )


def is_readable(inputs: Inputs) -> bool:
    """vLLM has asserted their types and shapes."""
    return (
        inputs.residual.shape[1:-1] == (STREAMS,)
        and all(each.is_contiguous() for each in inputs)
        and (inputs.projection.data_ptr() | inputs.norm.data_ptr()) % 16 == 0
    )


def run(inputs: Inputs, constants: Constants) -> Outputs:
    tokens, hidden = inputs.x.shape
    outputs = Outputs(
        torch.empty_like(inputs.residual),
        inputs.post.new_empty((tokens, STREAMS, 1)),
        torch.empty_like(inputs.matrix),
        torch.empty_like(inputs.x),
    )
    splits = hidden // _COLUMNS
    parts = inputs.post.new_empty((tokens, splits, 32))
    kernels, named = Mhc(hidden), inputs._asdict() | outputs._asdict()
    packed = kernels.pack(**named, **constants._asdict(), parts=parts)
    launch = kernels.program().launch
    weights = inputs.projection, inputs.scales, inputs.biases, inputs.norm
    launch("mhc_project", (splits, tokens), STREAMS * _COLUMNS, packed, early=weights)
    launch("mhc_collapse", (tokens, 1), hidden // 8 + 32, packed, early=weights)
    return outputs
