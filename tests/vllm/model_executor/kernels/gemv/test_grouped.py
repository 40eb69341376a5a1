# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4's grouped output projection, through vLLM's layer."""

import pytest
import torch

from tests.marks import is_offered

if not is_offered("linear-gemv"):
    pytest.skip("this vLLM has no linear-gemv", allow_module_level=True)

from vllm.model_executor.kernels.gemv.dense import grouped
from vllm.model_executor.kernels.gemv.dense.kinds import find_kinds
from vllm.model_executor.kernels.gemv.dense.tuning import Linears
from vllm.models.deepseek_v4.common.grouped_wo_a import DeepseekV4GroupedWoA
from vllm.models.deepseek_v4.nvidia.ops import o_proj
from vllm.overlay.paths.linear_gemv import PATH
from vllm_overlay.harness.cpu_cuda import h200
from vllm_overlay.suites.linear_gemv.inputs import (
    TOLERANCE,
    Weights,
    installed,
    make_weights,
)

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
RANK, HEADS = 256, 2


@pytest.fixture(params=[1, 3])
def layer(request, device, monkeypatch):
    """As DeepGEMM's loader leaves it, with the GEMV installed."""
    groups = request.param
    weights = make_weights(groups * RANK, HEADS * 512, FP8, device)
    layer = DeepseekV4GroupedWoA.__new__(DeepseekV4GroupedWoA)
    torch.nn.Module.__init__(layer)
    layer.n_local_groups = groups
    layer.weight = weights.values.unflatten(0, (groups, -1))
    layer.weight_scale_inv = weights.scales.unflatten(0, (groups, -1))
    monkeypatch.setattr(grouped, "kernels", {})
    with installed(weights, BF16):
        offered(layer).attach(None, {m: [2] for m in (1, 2, 4, 8)})
        yield layer


def offered(layer):
    (found,) = find_kinds(layer, BF16).items()
    return Linears(*found, h200())


def forward(layer, heads, positions, angles):
    return layer.grouped_forward(
        heads,
        positions,
        torch.cat([angles.cos(), angles.sin()], 1),
        n_groups=layer.n_local_groups,
        heads_per_group=HEADS,
        nope_dim=448,
        rope_dim=64,
        o_lora_rank=RANK,
        einsum_recipe=(1, 128, 128),
        tma_aligned_scales=False,
    )


def inputs(layer, tokens):
    """The heads are the first of a padded buffer's, as FlashMLA leaves them."""
    device, count = layer.weight.device, layer.n_local_groups * HEADS
    padded = make_weights(tokens, 8 * 512, BF16, device).values.view(tokens, 8, 512)
    angles = make_weights(99, 32, torch.float32, device).values
    return padded[:, :count], 7 + 9 * torch.arange(tokens, device=device), angles


@pytest.mark.parametrize("tokens", [1, 2, 8])
def test_each_group_meets_its_own_rows_once_rope_is_undone(layer, tokens):
    heads, positions, angles = inputs(layer, tokens)
    before = PATH.calls["grouped"]
    output = forward(layer, heads, positions, angles)
    assert PATH.calls["grouped"] == before + 1

    x = heads.double()
    pairs = torch.view_as_complex(x[..., 448:].unflatten(2, (32, 2)))
    pairs *= torch.exp(-1j * angles[positions, None].double())
    for group, own in enumerate(x.chunk(layer.n_local_groups, 1)):
        weights = Weights(layer.weight[group], layer.weight_scale_inv[group], 128)
        assert weights.error(output[:, group], own.flatten(1)) < TOLERANCE


@pytest.mark.parametrize("change", ["nine tokens", "packed scales", "BF16 weights"])
def test_other_calls_are_stocks(layer, monkeypatch, change):
    call = inputs(layer, 9 if change == "nine tokens" else 1)
    stock = torch.zeros(len(call[0]), layer.n_local_groups * RANK)
    monkeypatch.setattr(o_proj, "deep_gemm_fp8_o_proj", lambda *_, **__: stock)
    if change == "packed scales":
        layer.weight_scale_inv = layer.weight_scale_inv.view(torch.int32)
    if change == "BF16 weights":
        layer.weight = layer.weight.bfloat16().flatten(0, 1)
    assert forward(layer, *call).data_ptr() == stock.data_ptr()


def test_a_starts_check_sees_the_same_product(layer):
    linears = offered(layer)
    (own,), x = linears.layers, linears.random_tokens(2)
    exact = own.exact(x)
    output = own.gemv(linears.candidates[0], x)
    assert (output - exact).norm() < TOLERANCE * exact.norm()


@pytest.mark.gpu
def test_a_starts_check_passes_against_deepgemm(layer):
    grouped.kernels.clear()
    assert not any(check[0] for check in offered(layer).checks())
