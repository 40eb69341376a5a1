# SPDX-License-Identifier: Apache-2.0
"""The mHC pre-norm GEMM in Triton, with the outputs of DeepGEMM's.

vLLM's TileLang fallback has no splits, which the first layer asks for, and in a long
prefill it reads all the weights again for every two tokens.
"""

import torch

from vllm.triton_utils import tl, triton

# From here on, there are programs enough without splits.
_MIN_TOKENS = 1024
_TOKENS, _DEPTH = 32, 64
_enabled = False


def enable() -> None:
    """For this process's model, which cannot use DeepGEMM."""
    global _enabled
    _enabled = True


def replaces(tokens: int, deep_gemm: bool) -> bool:
    """Whether to run this in place of DeepGEMM's kernel, or else of TileLang's."""
    return _enabled and (deep_gemm or tokens >= _MIN_TOKENS)


def prenorm_gemm(
    x: torch.Tensor, weights: torch.Tensor, out: torch.Tensor, squares: torch.Tensor
) -> None:
    """Summed over the splits, `out` is x @ weights.T and `squares` is that of x * x."""
    splits, tokens, outputs = out.shape
    x = x.contiguous()
    portable_prenorm_gemm[triton.cdiv(tokens, _TOKENS), splits](
        x, weights, out, squares, tokens, x.shape[1], **_options(outputs)
    )


def compile_prenorm(outputs: int) -> None:
    pointers = (torch.bfloat16, *[torch.float32] * 3)
    portable_prenorm_gemm.warmup(*pointers, 0, 16, grid=(1,), **_options(outputs))


def _options(outputs: int) -> dict[str, int]:
    padded = max(16, triton.next_power_of_2(outputs))
    return {"OUTPUTS": outputs, "PADDED": padded, "TOKENS": _TOKENS, "DEPTH": _DEPTH}


@triton.jit(do_not_specialize=["tokens"])
def portable_prenorm_gemm(
    x_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    OUTPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    outputs = tl.arange(0, PADDED)[None, :]
    split, splits = tl.program_id(1), tl.num_programs(1)
    products = tl.zeros((TOKENS, PADDED), tl.float32)
    squares = tl.zeros((TOKENS, DEPTH), tl.float32)
    for step in range(split, tl.cdiv(width, DEPTH), splits):
        columns = step * DEPTH + tl.arange(0, DEPTH)
        inside = columns < width
        x = tl.load(x_ptr + rows * width + columns, (rows < tokens) & inside, 0.0)
        x = x.to(tl.float32)
        wanted = inside[:, None] & (outputs < OUTPUTS)
        weights = tl.load(weights_ptr + outputs * width + columns[:, None], wanted, 0.0)
        products = tl.dot(x, weights, products, input_precision="tf32")
        squares += x * x
    places = split * tokens + rows
    stored = (rows < tokens) & (outputs < OUTPUTS)
    tl.store(out_ptr + places * OUTPUTS + outputs, products, stored)
    tl.store(squares_ptr + places, tl.sum(squares, 1, keep_dims=True), rows < tokens)
