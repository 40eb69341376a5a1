# SPDX-License-Identifier: Apache-2.0
"""Dense decode against ragged, bit for bit, through the layer's `_forward_decode`."""

import json
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.marks import full
from tests.sandbox import RELEASE
from tests.targets import build_kernels
from vllm.config import VllmConfig
from vllm.models.deepseek_v4.amd import dense_decode
from vllm.v1.attention.ops import rocm_aiter_mla_sparse as ops
from vllm_overlay.harness.timing import capture
from vllm_overlay.suites.rocm_dense_decode.decode import Layer, Step, launches
from vllm_overlay.suites.rocm_dense_decode.emulation import (
    HEADS,
    architectures,
    as_architecture,
    as_gfx950,
    partial_kernel,
)

ATTENTION = [partial_kernel.fn.__name__, "_sparse_attn_decode_reduce_kernel"]
both_ratios = pytest.mark.parametrize("ratio", [4, 128])


@pytest.fixture(autouse=True, params=architectures())
def architecture(request, device):
    # The interpreter is slow, and few compute units mean few programs.
    with as_architecture(request.param, 1 if device == "cpu" else None):
        yield request.param


def make_step(ratio, rows, device, heads=None, **options):
    heads = heads or HEADS["gfx950" if ops._ON_GFX950 else "gfx942"]
    return Step(ratio, rows, device, heads, **options)


def assert_as_ragged(step, adaptive=False):
    ragged, dense = Layer(step, ragged=True), Layer(step)
    expected, metadata = ragged.decode(ragged.build(), adaptive), dense.build()
    with launches() as names:
        output = dense.decode(metadata, adaptive)
    assert names == ATTENTION
    assert output.isfinite().all() and output.any()
    assert torch.equal(output, expected)
    return output


@both_ratios
@pytest.mark.parametrize("size", [0, full(1), full(2)])
def test_padded_rows_and_holes(device, architecture, ratio, size):
    heads = {"gfx950": (8, 16, 32), "gfx942": (32, 64, 128)}[architecture][size]
    if heads > 64 and device == "cpu":
        pytest.skip("too slow in the interpreter")
    step = make_step(ratio, 4, device, heads, topk=512 if device == "cuda" else 128)
    step.fill([256] * 4)
    step.fill([200, None, 70, 0], holes=True)
    assert_as_ragged(step)


@pytest.mark.parametrize(
    ("ratio", "holes"), [full(4, False), (4, True), full(128, False)]
)
def test_boundary_lengths_over_stale_tails(device, ratio, holes):
    # Each of two splits takes whole tiles of 64 keys, and then up to two of 32.
    keys, topk = [1, 65, 129, 255], 256
    if device == "cuda" or not holes:
        keys += [64, 127, 128, 256]
    if device == "cuda":
        keys, topk = [*keys, 2, 31, 32, 33, 63, 191, 193, 511, 512, 513], 512
    step = make_step(ratio, len(keys), device, topk=topk, max_length=1024 * ratio)
    with (
        mock.patch.object(ops, "_decode_gfx950_num_splits", return_value=2),
        mock.patch.object(ops, "_decode_num_splits", return_value=2),
    ):
        step.fill([1024] * len(keys))
        step.fill(keys, holes)
        assert_as_ragged(step)


@pytest.mark.parametrize("topk", [64, full(2048)])
def test_the_narrowest_and_the_widest_top_k(device, topk):
    step = make_step(4, 1, device, topk=topk)
    step.fill([50], holes=True)
    assert_as_ragged(step)


def test_a_key_after_a_hole_counts(device):
    step = make_step(4, 1, device, topk=128)
    step.fill([3])
    whole = assert_as_ragged(step)
    step.topk[0, [1, 127]] = step.topk[0, [127, 1]]
    assert_as_ragged(step)
    step.topk[0, 127] = -1
    assert not torch.equal(assert_as_ragged(step), whole)


@pytest.mark.parametrize("ratio", [full(4), 128])
@pytest.mark.parametrize("architecture", ["gfx950"], indirect=True)
def test_adaptive_splits(device, ratio):
    step = make_step(ratio, 16, device, max_length=512 * ratio)
    step.fill([512, 40, 300, *[None] * 13])
    if device == "cpu":
        step.window.decode_swa_ragged_indptr.clamp_(max=3 * 128)  # For speed.
    kernel = partial_kernel
    with as_gfx950(96), mock.patch.object(kernel, "run", wraps=kernel.run) as spy:
        assert_as_ragged(step, adaptive=True)
    ragged, dense = (call.kwargs for call in spy.call_args_list)
    assert ragged == dense and dense["ADAPTIVE_SPLITS"]


@both_ratios
def test_a_short_step_is_split_as_the_ragged_one(device, architecture, ratio):
    """The number of splits follows the size of the indices, and decides rounding."""
    step = make_step(ratio, 2, device, max_length=4096 * ratio)
    step.fill([9, 5])
    with (
        as_architecture(architecture),
        mock.patch.object(partial_kernel, "run") as partial,
        mock.patch.object(ops._sparse_attn_decode_reduce_kernel, "run"),
    ):
        for layer in (Layer(step, ragged=True), Layer(step)):
            layer.decode(layer.build())
    ragged, dense = partial.call_args_list
    assert ragged.kwargs == dense.kwargs
    assert ragged.args[5].numel() == dense.args[5].numel()


@pytest.mark.parametrize("rows", [1, full(3)])
def test_metadata_of_a_short_step_reads_a_longer_row(device, rows):
    """What a graph does: the launch's arguments stay, and the buffers change."""
    step = make_step(128, rows, device)
    step.fill([5] * rows)
    layers = Layer(step, ragged=True), Layer(step)
    captured = [layer.build() for layer in layers]
    assert captured[1].c128a_global_decode_topk_indices.shape[-1] == 128
    outputs = []
    for keys in (256, 128):
        step.fill([keys] * rows)
        for layer, metadata in zip(layers, captured, strict=True):
            layer.build()
            outputs.append(layer.decode(metadata))
    assert torch.equal(*outputs[:2]) and torch.equal(*outputs[2:])
    assert not torch.equal(outputs[1], outputs[3])


@pytest.mark.gpu
@both_ratios
@pytest.mark.parametrize("first", [1024, 5], ids=["long capture", "short capture"])
def test_replays_long_short_and_long_again(ratio, first):
    step = make_step(ratio, 16, "cuda", max_length=1024 * ratio)
    step.fill([first] * 16)
    layers = Layer(step, ragged=True), Layer(step)
    metadata = [layer.build() for layer in layers]
    graph, outputs = capture(
        [lambda n=n: layers[n].decode(metadata[n], ratio == 128) for n in (0, 1)]
    )
    seen = []
    for keys in ([1024] * 16, [3, None, 70, 0] * 4, [1000, 300] * 8):
        step.fill(keys, holes=True)
        for layer in layers:
            layer.build()
        graph.replay()
        assert torch.equal(*outputs)
        assert not any(torch.equal(outputs[1], earlier) for earlier in seen)
        seen.append(outputs[1].clone())


class Operators(TorchDispatchMode):
    """Records the torch operators that do more than allocate or make a view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in str(operator):
            self.names.append(str(operator))
        return operator(*args, **kwargs or {})


def test_a_c4_layer_launches_nothing_for_its_metadata(device, architecture):
    step = make_step(4, 2, device)
    step.fill([9, 9])
    work = []
    for layer in (Layer(step, ragged=True), Layer(step)):
        metadata = layer.build()
        kernels = type(ops._sparse_attn_decode_reduce_kernel)
        partial = mock.patch.object(partial_kernel, "run")
        with (
            mock.patch.object(kernels, "run"),
            partial,
            launches() as names,
            Operators() as operators,
        ):
            layer.decode(metadata)
        work.append([*operators.names, *names])
    assert len(work[0]) >= 6
    # On gfx942, stock also copies the kernel's output into place.
    assert work[1] == ["aten.copy_.default"] * (architecture == "gfx942") + ATTENTION


def test_the_c128_builder_has_no_ragged_buffers(device):
    step = make_step(128, 2, device)
    step.fill([9, 9])
    buffers, kernels = [], []
    for layer in (Layer(step, ragged=True), Layer(step)):
        tensors = filter(torch.is_tensor, vars(layer.builder).values())
        buffers.append(sum(tensor.nbytes for tensor in tensors))
        with launches() as names:
            layer.build()
        kernels.append(len(names))
    assert buffers[1] < 0.7 * buffers[0]
    assert kernels[1] == kernels[0] - 2


@both_ratios
def test_aiter_is_given_ragged_input(device, ratio):
    step = make_step(ratio, 2, device)
    step.fill([9, 5])
    layer = Layer(step, aiter=True)
    with mock.patch.object(type(layer.attention), "_aiter_sparse_mla") as aiter:
        layer.decode(layer.build())
    assert aiter.call_args.args[-1].tolist() == [0, 9, 14]


@both_ratios
@pytest.mark.parametrize("architecture", ["gfx950"], indirect=True)
@pytest.mark.parametrize(
    ("gfx942", "heads"),
    [(False, 32), (True, 16), *[(True, 32)] * (RELEASE == "0.35.0")],
)
def test_another_kernel_is_given_ragged_input(device, ratio, gfx942, heads):
    step = make_step(ratio, 2, device, heads)
    step.fill([9, 5])
    with (
        mock.patch.object(ops, "_ON_GFX950", False),
        mock.patch.object(ops, "_ON_GFX942", gfx942),
        mock.patch.object(ops, "_rocm_sparse_attn_decode_ragged_triton") as attention,
    ):
        attention.return_value = step.q
        layer = Layer(step)
        layer.decode(layer.build())
    assert attention.call_args.kwargs["extra_indptr"].tolist() == [0, 9, 14]


def test_what_the_predicate_does_not_know_is_ragged(device):
    layer = Layer(make_step(4, 1, device)).attention
    assert dense_decode.why_not_dense(layer) is None
    usual = layer.topk_indices_buffer
    for indices in (None, usual[:, :384], usual.long(), usual[:, ::2], usual[None]):
        layer.topk_indices_buffer = indices
        assert "top-k" in dense_decode.why_not_dense(layer)
    assert not dense_decode.all_dense(VllmConfig(), ["no such layer"])
    assert not dense_decode.all_dense(VllmConfig(), [])


@pytest.mark.full
def test_the_kernel_builds_for_the_gpu_with_no_new_spills(architecture):
    output = build_kernels(__file__, architecture, VLLM_TARGET_DEVICE="cpu")
    lines = [json.loads(line) for line in output if line[:1] == "{"]
    assert [line["adaptive"] for line in lines] == [
        False,
        False,
        architecture == "gfx950",
    ]
    for line in lines:
        assert line["ragged"] == line["stock"]
        assert line["dense"]["code"] != line["stock"]["code"]
        assert line["dense"]["vgpr_spill_count"] == 0
        assert line["dense"]["sgpr_spill_count"] <= line["stock"]["sgpr_spill_count"]
        # Above 256, a SIMD holds one wave and not two.
        assert line["dense"]["vgpr_count"] <= max(256, line["stock"]["vgpr_count"])


def test_gfx942_is_tested_from_the_release_that_gave_it_the_kernel():
    assert ("gfx942" in architectures()) == (RELEASE != "0.35.0")
