# SPDX-License-Identifier: Apache-2.0
"""The portable path's kernels, against stock's or against torch."""

from unittest import mock

import pytest
import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import Batch, Size
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import score_bytes
from vllm.model_executor.kernels.mhc import tilelang, triton_prenorm
from vllm.models.deepseek_v4.nvidia.portable import prefill
from vllm.models.deepseek_v4.nvidia.portable.gathered import score_gathered
from vllm.models.deepseek_v4.nvidia.portable.quantize import to_e4m3
from vllm.models.deepseek_v4.nvidia.portable.weights import DequantizedAtLoad
from vllm.triton_utils import tl, triton
from vllm_overlay.harness import fp8
from vllm_overlay.suites.dsv4_indexer.step import ROUNDING, Step, causal
from vllm_overlay.suites.dsv4_portable import kernels


@triton.jit
def encode(out_ptr, values_ptr, COUNT: tl.constexpr):
    offsets = tl.program_id(0) * COUNT + tl.arange(0, COUNT)
    tl.store(out_ptr + offsets, to_e4m3(tl.load(values_ptr + offsets)))


def test_every_bf16_value_and_its_neighbours_round_as_torch_does(device):
    bits = torch.arange(-(1 << 15), 1 << 15, device=device, dtype=torch.int32) << 16
    values = torch.cat([bits - 1, bits, bits + 1]).view(torch.float32).nan_to_num()
    codes = torch.empty_like(values, dtype=torch.uint8)
    encode[(len(values) // 4096,)](codes, values, 4096)
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(codes, expected.view(torch.uint8))


@pytest.mark.parametrize(("dim", "ratio"), [(512, 4), (512, 128), (128, 4)])
def test_the_compressor_writes_stocks_cache(device, dim, ratio):
    ours, stock = kernels.compressed(dim, ratio, device)
    assert kernels.differing(ours, stock) < kernels.TOLERANCE
    # Only tokens that end no run, or are padding, have slots in the first page.
    assert len(ours[0].unique()) == 1 < len(ours[1].unique())


def test_the_queries_are_stocks(device):
    (codes, weights), (stock_codes, stock_weights) = kernels.queries(3, device)
    assert kernels.differing(codes, stock_codes) < kernels.TOLERANCE
    torch.testing.assert_close(weights, stock_weights, atol=0, rtol=1e-6)


def run_prefill(step, keys, budget):
    """The number of slices, how many used gathered keys, and the most bytes held."""
    size = Size(1, len(step.lengths), keys, 512)
    request = Batch(
        size, step.queries, step.weights, step.lengths, step.tables[0], step.cache
    )
    with (
        mock.patch.object(prefill, "select", wraps=prefill.select) as select,
        mock.patch.object(prefill, "score_gathered", wraps=score_gathered) as gathered,
    ):
        prefill.index_prefill(request, step.indices, budget)
    assert step.error() < ROUNDING
    held = max(call.args[1].nbytes for call in select.call_args_list)
    if gathered.called:
        held += sum(tensor.nbytes for tensor in gathered.call_args.args[0])
    return select.call_count, gathered.call_count, held


@pytest.mark.parametrize(
    ("rows_in_budget", "slices", "gathered"),
    [(0, 4, 0), (5, 3, 0), (100, 2, 0), (120, 2, 2)],
)
def test_prefill_selects_the_top_k_within_its_budget(
    device, rows_in_budget, slices, gathered
):
    # The first rows have fewer keys than are selected, and the last has no pair.
    step = Step([[0, 3, 512, *causal(2600, 4)]], device)
    row = score_bytes(Size(1, 1, 650, 512))
    *counts, held = run_prefill(step, 650, rows_in_budget * row)
    assert counts == [slices, gathered]
    assert held <= max(2, rows_in_budget) * row


def test_gathered_keys_count_against_the_budget(device):
    # The last rows go past the 4096 keys of one program.
    step = Step([[*[1] * 66, 4096, 4097, 4200]], device)
    budget = 122 * score_bytes(Size(1, 1, 4200, 512))
    slices, gathered, held = run_prefill(step, 4200, budget)
    assert slices == gathered == 3
    assert held <= budget


@pytest.mark.parametrize(("tokens", "width"), [(1, 4096), (33, 448)])
def test_the_first_layers_prenorm_needs_no_deep_gemm(device, tokens, width):
    random = torch.Generator(device).manual_seed(0)
    x = torch.randn(tokens, width, generator=random, device=device).bfloat16()
    weights = torch.randn(24, width, generator=random, device=device)
    with (
        mock.patch.object(triton_prenorm, "_enabled", True),
        mock.patch("vllm.utils.deep_gemm.tf32_hc_prenorm_gemm") as deep_gemm,
        mock.patch(
            "vllm.model_executor.kernels.mhc.warmup.compute_mhc_num_splits"
        ) as n,
    ):
        n.return_value = 3
        out, squares = tilelang._hc_prenorm_gemm_outputs(
            x, weights, hidden_size=width, hc_mult=4, use_tilelang_fallback=False
        )
    assert not deep_gemm.called and len(out) == 3
    exact = x.double() @ weights.double().T
    assert (out.sum(0) - exact).norm() < 2e-3 * exact.norm()  # TF32 has 11 bits.
    torch.testing.assert_close(squares.sum(0), x.float().square().sum(1))


def test_other_models_keep_their_prenorm_kernels():
    assert not triton_prenorm.replaces(8192, deep_gemm=True)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.float8_e8m0fnu])
def test_a_weight_is_dequantized_exactly(scale_type):
    weight, scales = fp8.random_weight((256, 384), torch.Generator().manual_seed(0))
    scales = scales.log2().round().exp2()
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    layer.weight_scale_inv, layer.weight_block_size = scales.to(scale_type), [128, 128]
    for _ in range(2):
        DequantizedAtLoad().process_weights_after_loading(layer)
        assert layer.weight.dtype == torch.bfloat16
        assert torch.equal(layer.weight.float(), fp8.dequantize(weight, scales))
