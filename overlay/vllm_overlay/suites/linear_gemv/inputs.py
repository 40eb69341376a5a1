# SPDX-License-Identifier: Apache-2.0
"""Seeded weights, and the GEMV installed for them without a calibration."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from vllm.model_executor.kernels.gemv import linear_kernel
from vllm.model_executor.kernels.gemv.backends import row_major
from vllm.model_executor.kernels.gemv.dense import hooks
from vllm.model_executor.kernels.gemv.matrix import Matrix
from vllm.utils.math_utils import cdiv
from vllm_overlay.harness.cpu_cuda import kernels_on

BLOCK = 128
# Rounding the output to BF16 gives 0.002.
TOLERANCE = 0.004


class Weights(NamedTuple):
    """In the order of `try_gemv`."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    block: int = 0

    def error(
        self, output: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> float:
        """Relative to the product in FP64."""
        exact = self.values.float().double()
        if self.scales is not None:
            rows, columns = exact.shape
            spread = self.scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
            exact *= spread[:rows, :columns]
        expected = x.double() @ exact.T + (0 if bias is None else bias)
        return float((output - expected).norm() / expected.norm())


def make_weights(rows: int, columns: int, dtype: torch.dtype, device: str) -> Weights:
    random = torch.Generator().manual_seed(0)
    values = torch.randn(rows, columns, generator=random).to(device, dtype)
    if dtype != torch.float8_e4m3fn:
        return Weights(values)
    scales = torch.rand(cdiv(rows, BLOCK), cdiv(columns, BLOCK), generator=random)
    return Weights(values, (0.5 + scales).to(device), BLOCK)


def installed(
    weights: Weights, dtype: torch.dtype, candidate: int = 0, most: int = 8
) -> AbstractContextManager[None]:
    block = [weights.block] * 2 if weights.block else None
    matrix = row_major(weights.values, dtype, weights.scales, block)
    return installed_for(matrix, dtype, candidate, most=most)


@contextmanager
def installed_for(
    matrix: Matrix,
    dtype: torch.dtype,
    candidate: int = 0,
    takes_fp8: bool = False,
    most: int = 8,
) -> Iterator[None]:
    stored, sizes = matrix.stored, linear_kernel.served_tokens(most)
    given = torch.float8_e4m3fn if takes_fp8 else dtype
    with kernels_on(matrix.tensors.values.device.type) as device:
        chosen = linear_kernel.candidates(stored, dtype, device, takes_fp8, most)[
            candidate
        ]
        served = {(stored, given, m): chosen for m in sizes}
        with mock.patch.dict(hooks.kernels, served):
            yield
