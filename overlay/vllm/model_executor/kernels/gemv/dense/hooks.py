# SPDX-License-Identifier: Apache-2.0
"""What vLLM's linear kernels call, where the number of tokens is concrete.

A call is matched by the layout of its weights, so nothing here outlives a reload.
"""

from typing import TYPE_CHECKING

import torch

from vllm.config import VllmConfig
from vllm.model_executor.kernels.gemv.backends import row_major
from vllm.model_executor.kernels.gemv.matrix import Stored, Unsupported
from vllm.model_executor.kernels.gemv.requirements import why_not_kernels
from vllm.overlay.fast_path import Checks, predicate, unless
from vllm.overlay.paths.linear_gemv import ENABLED, PATH
from vllm.utils.torch_utils import direct_register_custom_op, eager_bypass_custom_op

if TYPE_CHECKING:
    from vllm.model_executor.kernels.gemv.dense.kernel import Kernel
    from vllm.v1.worker.gpu_worker import Worker

MAX_TOKENS = 8
# By layout, activations' dtype and number of tokens. Calibration fills it.
kernels: dict[tuple[Stored, torch.dtype, int], "Kernel"] = {}


@predicate
def why_not_engine(config: VllmConfig) -> Checks:
    yield ENABLED.read() != "1", "VLLM_OVERLAY_LINEAR_GEMV is not 1"
    yield unless(why_not_kernels(config))


def is_wanted(config: VllmConfig | None) -> bool:
    """This decides what torch.compile sees, so it must not depend on any timing."""
    return config is not None and not why_not_engine(config)


def prepare_linear_layers(worker: "Worker") -> None:
    """Every rank of a tensor-parallel group has to call this, before graphs exist."""
    kernels.clear()
    if reason := why_not_engine(worker.vllm_config):
        PATH.report("off", reason)
        return
    from vllm.model_executor.kernels.gemv.dense.calibrate import calibrate

    calibrate(worker.vllm_config, worker.get_model())


def try_gemv(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor | None = None,
    block: int = 0,
    bias: torch.Tensor | None = None,
) -> torch.Tensor | None:
    """None leaves the call to stock. `block` is the edge of a square of FP8 weights."""
    if not kernels or len(x) > MAX_TOKENS or not _is_readable(x, weight, bias):
        return None
    try:
        matrix = row_major(weight, x.dtype, scales, [block, block] if block else None)
    except Unsupported:
        return None
    if (kernel := kernels.get((matrix.stored, x.dtype, len(x)))) is None:
        return None
    PATH.count("gemv")
    return kernel(matrix, x, bias)


def _is_readable(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> bool:
    """The tokens may be columns of a wider tensor, if each starts at 16 bytes."""
    return (
        x.ndim == weight.ndim == 2
        and x.shape[1] == weight.shape[1]
        and x.device == weight.device
        and x.stride(1) == 1
        and (x.data_ptr() | x.stride(0) * x.itemsize) % 16 == 0
        and (
            bias is None
            or (bias.dtype, bias.shape, bias.stride())
            == (x.dtype, weight.shape[:1], (1,))
        )
    )


def unquantized(
    layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """In place of `cuda_unquantized_gemm`."""
    skinny = bias is None and x.ndim == 2 and getattr(layer, "use_skinny_gemm", False)
    output: torch.Tensor = _op(x, layer.weight, bias, skinny)
    return output


def _unquantized(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, skinny: bool
) -> torch.Tensor:
    if (output := try_gemv(x, weight, bias=bias)) is not None:
        return output
    if skinny and x.is_cuda:
        return torch.ops.vllm.cuda_skinny_unquantized_gemm(x, weight)
    # The compiled graph counts on these strides.
    return torch.nn.functional.linear(x, weight, bias).contiguous()


def _unquantized_fake(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, skinny: bool
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


direct_register_custom_op("linear_gemv", _unquantized, fake_impl=_unquantized_fake)
_op = eager_bypass_custom_op("linear_gemv", _unquantized)
