# SPDX-License-Identifier: Apache-2.0
"""The linear GEMV for tokens in FP8. With no GPU, its CUDA source runs on the CPU."""

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

from tests.marks import is_offered

if not is_offered("linear-gemv"):
    pytest.skip("this vLLM has no linear-gemv", allow_module_level=True)

from vllm.model_executor.kernels.gemv import linear_kernel
from vllm.model_executor.kernels.gemv.backends import row_major
from vllm.model_executor.kernels.gemv.dense import cutlass, hooks
from vllm.model_executor.kernels.jit import nvrtc
from vllm.overlay.paths.linear_gemv import PATH
from vllm_overlay.harness.cpu_cuda import h200
from vllm_overlay.suites.linear_gemv.inputs import (
    TOLERANCE,
    Weights,
    installed_for,
    make_weights,
)

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn


def column(count, device):
    return torch.logspace(-2, 0, count, device=device)[:, None]


def layer(rows, columns, dtype, device):
    values, scales = (
        make_weights(rows, columns, FP8, device).values,
        column(rows, device),
    )
    exact = Weights(values.float() * scales)
    return values.T, scales, row_major(values, dtype, scales), exact


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "candidate", "counts"),
    [
        (2048, 64, BF16, 0, (1, 2, 8)),
        (48, 1280, FP16, -1, (1, 2, 8)),
        (48, 64, BF16, 0, (17, 40, 64)),
    ],
)
def test_the_product_is_that_of_the_quantised_tokens(
    device, rows, columns, dtype, candidate, counts
):
    weight, scales, matrix, exact = layer(rows, columns, dtype, device)
    bias = make_weights(1, rows, dtype, device).values[0]
    codes = torch.arange(counts[-1] * columns, device=device) * 37 % 256
    # Every value of E4M3 but its NaNs.
    tokens = (
        (codes - (codes % 128 == 127).int()).to(torch.uint8).view(-1, columns).view(FP8)
    )
    with installed_for(matrix, dtype, candidate, True, counts[-1]):
        for count, added in zip(counts, (bias, None, bias), strict=True):
            x = tokens[:count]
            for own in (column(count, device), torch.tensor(0.03, device=device)):
                before = PATH.calls["gemv"]
                output = cutlass.cutlass_scaled_mm(x, weight, own, scales, dtype, added)
                assert (output.dtype, PATH.calls["gemv"]) == (dtype, before + 1)
                assert exact.error(output, x.float() * own, added) < TOLERANCE


@pytest.mark.parametrize(
    ("dtype", "change"),
    [
        pytest.param(FP16, lambda scales: scales, id="another output"),
        pytest.param(BF16, lambda scales: scales.repeat(1, 2), id="groups"),
        pytest.param(BF16, lambda scales: scales.repeat(1, 2)[:, :1], id="strided"),
        pytest.param(BF16, lambda scales: scales.half(), id="narrow scales"),
    ],
)
def test_other_calls_are_left_to_stock(device, dtype, change):
    *_, matrix, _ = layer(32, 128, BF16, device)
    x, scales = make_weights(2, 128, FP8, device).values, column(2, device)
    with installed_for(matrix, BF16, takes_fp8=True):
        assert hooks.try_matrix(x, lambda: matrix, None, BF16, scales) is not None
        assert hooks.try_matrix(x, lambda: matrix, None, dtype, change(scales)) is None


def test_inductor_keeps_the_quantisation_and_calls_it_without_the_dispatcher(device):
    weight, scales, matrix, exact = layer(32, 128, BF16, device)
    static = torch.tensor(0.5, device=device)

    def model(x):
        own = x.abs().amax(1, keepdim=True).float() / 448
        tokens = (x / own).clamp(-448, 448).to(FP8)
        return (
            tokens,
            own,
            *(
                cutlass.cutlass_scaled_mm(tokens, weight, each, scales, BF16).neg()
                for each in (own, static)
            ),
        )

    cutlass.bypass_the_dispatcher()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    x = make_weights(7, 128, BF16, device).values
    with (
        installed_for(matrix, BF16, takes_fp8=True),
        config.patch(fx_graph_cache=False),
    ):
        _, (code,) = run_and_get_code(compiled, x)
        before = PATH.calls["gemv"]
        tokens, own, dynamic, fixed = compiled(x[:3].clone())
    assert PATH.calls["gemv"] == before + 2
    assert exact.error(-dynamic, tokens.float() * own) < TOLERANCE
    assert exact.error(-fixed, tokens.float() * static) < TOLERANCE
    assert code.count("extern_kernels.vllm_linear_gemv_fp8(") == 2


def test_every_candidate_compiles_for_hopper():
    *_, matrix, _ = layer(1536, 7168, BF16, "cpu")
    for each in linear_kernel.candidates(matrix.stored, BF16, h200(), takes_fp8=True):
        assert (
            b"linear_gemv"
            in nvrtc.Program(each.source(), each.directories(), h200()).binary
        )
