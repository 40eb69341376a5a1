# SPDX-License-Identifier: Apache-2.0
"""The linear GEMV through its hooks. With no GPU, its CUDA source runs on the CPU."""

import cProfile
import pstats
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code

from tests.marks import is_offered

if not is_offered("linear-gemv"):
    pytest.skip("this vLLM has no linear-gemv", allow_module_level=True)

import vllm._custom_ops as ops
from tests.cards import beside_a_rank, card, set_clock
from tests.integration.absent_card import machete
from vllm.config import VllmConfig
from vllm.model_executor.kernels.gemv import backends, linear_kernel
from vllm.model_executor.kernels.gemv.backends import row_major
from vllm.model_executor.kernels.gemv.dense import hooks, tuning
from vllm.model_executor.kernels.gemv.dense.kinds import Kind, Layer, recognise
from vllm.model_executor.kernels.gemv.layouts import Tensors
from vllm.model_executor.kernels.jit import nvrtc
from vllm.model_executor.kernels.linear.cute_dsl import skinny_gemm_plans
from vllm.model_executor.kernels.linear.fp8 import flashinfer
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.utils import maybe_use_skinny_gemm
from vllm.models.deepseek_v4.compressor import DeepseekV4CompressorKVScoreLinear
from vllm.overlay import tuner
from vllm.overlay.paths.linear_gemv import PATH
from vllm.overlay.reasons import Unsupported
from vllm.overlay.tunable import Tunable
from vllm.scalar_type import scalar_types
from vllm_overlay.harness.cpu_cuda import h200, kernels_on
from vllm_overlay.harness.timing import capture
from vllm_overlay.suites.linear_gemv.inputs import (
    TOLERANCE,
    Weights,
    installed,
    installed_for,
    make_weights,
)

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
MORE_OPERATIONS = """
template <class Inner> struct Negated : Inner {
  template <int kRun> void read(Words<8>& to, auto... given) const {
    Inner::template read<kRun>(to, given...);
    for (u32& pair : to.at) pair ^= 0x80008000;
  }
};
struct Relu : Operation { float apply(float sum, int) const { return fmaxf(sum, 0); } };
"""


def tokens(count, columns, dtype, device):
    """Columns of a wider tensor, as a split of a merged projection gives them."""
    return make_weights(count, columns + 24, dtype, device).values[:, 8 : 8 + columns]


def hooks_called(function, *arguments):
    """The result, and the names of the hooks' functions that were entered."""
    with cProfile.Profile() as profile:
        result = function(*arguments)
    entered = pstats.Stats(profile).stats
    return result, {name for file, _, name in entered if file == hooks.__file__}


@pytest.mark.parametrize(
    ("rows", "columns", "stored", "dtype", "candidate"),
    [
        (2048, 192, BF16, BF16, 0),
        (1032, 1024, FP16, FP16, 1),
        (64, 2880, BF16, BF16, -1),
        (1, 64, BF16, BF16, 0),
        (2064, 384, FP8, BF16, 0),
        (1032, 1280, FP8, BF16, 1),
        (132, 2048, FP8, BF16, 2),
    ],
)
def test_the_product_is_fp64s_but_for_the_last_rounding(
    device, rows, columns, stored, dtype, candidate
):
    weights = make_weights(rows, columns, stored, device)
    bias = 9 * make_weights(1, rows, dtype, device).values[0]
    with installed(weights, dtype, candidate):
        for count, added in ((1, None), (2, bias), (3, bias), (8, None)):
            x, before = tokens(count, columns, dtype, device), PATH.calls["gemv"]
            output = hooks.try_gemv(x, *weights, added)
            assert PATH.calls["gemv"] == before + 1
            assert weights.error(output, x, added) < TOLERANCE
            assert torch.equal(output, hooks.try_gemv(x, *weights, added))


@pytest.mark.parametrize(
    ("rows", "columns", "stored", "most", "candidate"),
    [(48, 2880, BF16, 16, 0), (2064, 128, FP8, 16, -1), (3, 1280, BF16, 64, -1)],
)
def test_so_is_that_of_up_to_64_tokens(device, rows, columns, stored, most, candidate):
    weights = make_weights(rows, columns, stored, device)
    bias = 9 * make_weights(1, rows, BF16, device).values[0]
    with installed(weights, BF16, candidate, most):
        for count in (9, 16) if most == 16 else (17, 32, 33, 64):
            x, before = tokens(count, columns, BF16, device), PATH.calls["gemv"]
            output = hooks.try_gemv(x, *weights, bias)
            assert PATH.calls["gemv"] == before + 1
            assert weights.error(output, x, bias) < TOLERANCE
            assert torch.equal(output, hooks.try_gemv(x, *weights, bias))


@pytest.mark.parametrize(("stored", "most"), [(BF16, 16), (FP8, 64)])
def test_so_is_that_of_blocks_with_several_tiles(device, stored, most):
    """Some warps get no columns, and the last part of the tokens is not full."""
    weights = make_weights(2048, 192 if stored is BF16 else 128, stored, device)
    matrix = row_major(
        weights.values, BF16, weights.scales, weights.block and [128] * 2
    )
    bias = 9 * make_weights(1, 2048, BF16, device).values[0]
    x = tokens(11 if most == 16 else 35, weights.values.shape[1], BF16, device)
    with kernels_on(device):
        offered = linear_kernel.candidates(matrix.stored, BF16, h200(), False, most)
        tall = [each for each in offered if each.tiles > 1]
        assert tall
        for each in tall:
            assert weights.error(each(matrix, x, bias), x, bias) < TOLERANCE, each


def test_a_blocks_tiles_never_cross_into_another_group():
    stored = row_major(torch.empty(4096 + 128, 64, dtype=BF16), BF16).stored
    for groups, tallest in (1, 4), (4, 2), (8, 1):
        offered = linear_kernel.candidates(stored, BF16, h200(), False, 64, groups)
        assert max(each.tiles for each in offered) == tallest


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_machetes_weights_give_the_checkpoints_product(
    device, monkeypatch, has_zero_points
):
    rows, columns, group = 128, 384, 64 if has_zero_points else 128
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(0))
    codes = draw(16, (rows, columns), dtype=torch.uint8)
    scales = (draw(-99, 99, (columns // group, rows)) / 997).bfloat16()
    zero_points = draw(16, scales.shape) if has_zero_points else torch.tensor(8)
    exact = (
        codes.long().T.unflatten(0, (-1, group)).movedim(1, 0) - zero_points
    ) * scales.double()
    weights = Weights(exact.movedim(0, 1).flatten(0, 1).T.to(device))

    packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32).T.to(device)
    stored = scalar_types.uint4 if has_zero_points else scalar_types.uint4b8
    prepack = machete.prepack if device == "cpu" else ops.machete_prepack_B
    offsets = (-scales * zero_points).to(device) if has_zero_points else None
    tensors = Tensors(prepack(packed, BF16, stored, BF16), scales.to(device), offsets)

    def model(x, mm=hooks.machete_mm):
        return mm(
            x,
            tensors.values,
            stored,
            b_group_zeros=offsets,
            b_group_scales=tensors.scales,
            b_group_size=group,
        )

    def absent_machete(x, *others):
        """Its result tells the arguments apart."""
        words = [each.data_ptr() if torch.is_tensor(each) else each for each in others]
        return x.new_full((len(x), rows), hash(tuple(words)) % 251)

    if device == "cpu":
        absent_machete.default = absent_machete
        monkeypatch.setattr(torch.ops._C, "machete_mm", absent_machete, raising=False)
    hooks.bypass_the_dispatcher()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with (
        installed_for(backends.machete(tensors, BF16), BF16),
        config.patch(fx_graph_cache=False),
    ):
        for run, count in ((model, 1), (model, 5), (compiled, 8)):
            x, before = tokens(count, columns, BF16, device), PATH.calls["gemv"]
            output = run(x.contiguous() if run is compiled else x)
            assert weights.error(output, x) < TOLERANCE
            assert PATH.calls["gemv"] == before + 1
        x = tokens(65, columns, BF16, device).contiguous()
        output, entered = hooks_called(compiled, x)
        assert not entered
        assert torch.equal(output, model(x, ops.machete_mm))
        assert torch.equal(output, model(x))


@pytest.mark.gpu
def test_it_adds_a_bias_that_the_kernel_before_it_writes():
    """That kernel lets this one start at once, and has far more to read."""
    large, x = make_weights(2048, 65536, BF16, "cuda"), tokens(1, 65536, BF16, "cuda")
    small = make_weights(2048, 64, BF16, "cuda")
    first, second = (
        (linear_kernel.candidates(matrix.stored, BF16, h200())[0], matrix)
        for matrix in (row_major(each.values, BF16) for each in (large, small))
    )

    def chain():
        bias = first[0](first[1], x)[0]
        return bias, second[0](second[1], x[:, :64], bias)

    graph, ((bias, output),) = capture([chain])
    for _ in range(5):
        x.neg_()
        graph.replay()
        assert small.error(output, x[:, :64], bias) < TOLERANCE


def test_an_implementation_that_is_set_after_the_start_is_not_skipped(device):
    weights, method = make_weights(32, 128, BF16, device), UnquantizedLinearMethod()
    layer, x = SimpleNamespace(weight=weights.values), tokens(1, 128, BF16, device)
    method.use_gemv, method._gemm_impl = True, lambda *_: "another"
    with installed(weights, BF16):
        assert method.apply(layer, x) == "another"


def test_qwen4s_own_kernel_is_not_reported_as_ours():
    from vllm.models.qwen4_exp.nvidia.low_latency_gemm import (
        Qwen4ExpLowLatencyLinearMethod,
    )

    layer = SimpleNamespace(quant_method=Qwen4ExpLowLatencyLinearMethod())
    layer.quant_method.use_gemv = True
    with pytest.raises(Unsupported, match="vLLM chose Qwen4"):
        recognise(layer, BF16)


def test_deepseek_v4s_compressor_gets_unrounded_sums(device):
    weights, x = make_weights(64, 256, BF16, device), tokens(3, 256, BF16, device)
    before = PATH.calls["gemv"]
    with installed(weights, BF16):
        output = DeepseekV4CompressorKVScoreLinear.forward(
            SimpleNamespace(weight=weights.values), x
        )
    assert (output.dtype, PATH.calls["gemv"]) == (torch.float32, before + 1)
    assert weights.error(output, x) < 1e-5


def test_so_does_a_compiled_router(device, monkeypatch):
    weights, mm = make_weights(64, 256, BF16, device), torch.mm
    if device == "cpu":  # It has no product with a wider output.
        monkeypatch.setattr(
            torch, "mm", lambda x, w, out_dtype: mm(x.float(), w.float())
        )
    gate = SimpleNamespace(weight=weights.values, cdna_version=0, _return=lambda x: x)
    tiers = "ll_bf16", "ll_fp32w", "fp32_router", "bf16x3_router", "rocm_bf16x3_router"
    vars(gate).update({f"allow_{each}_gemm": False for each in tiers})
    gate.allow_cublas_router_gemm = gate.use_gemv = True
    hooks.bypass_the_dispatcher()
    compiled = torch.compile(
        lambda x: GateLinear.forward(gate, x), fullgraph=True, dynamic=True
    )
    with installed(weights, BF16), config.patch(fx_graph_cache=False):
        for count, calls in ((99, 0), (3, 1), (9, 0)):
            x, before = tokens(count, 256, BF16, device), PATH.calls["gemv"]
            output = compiled(x.contiguous())
            assert (output.dtype, PATH.calls["gemv"]) == (torch.float32, before + calls)
            assert weights.error(output, x) < 1e-5


def test_vllms_block_fp8_op_takes_it(device):
    weights, x = make_weights(160, 256, FP8, device), tokens(2, 256, BF16, device)
    with installed(weights, BF16):
        output = flashinfer._dynamic_flashinfer_deepgemm_blockscale_gemm_op(
            x, *weights, False
        )
    assert weights.error(output, x) < TOLERANCE


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda x, w, b: (x.repeat(5, 1)[:9], w, b), id="nine tokens"),
        pytest.param(lambda x, w, b: (x[:0], w, b), id="no token"),
        pytest.param(lambda x, w, b: (x[None], w, b), id="three dimensions"),
        pytest.param(lambda x, w, b: (x.T.contiguous().T, w, b), id="transposed x"),
        pytest.param(lambda x, w, b: (x.repeat(1, 2)[:, 1:129], w, b), id="unaligned"),
        pytest.param(lambda x, w, b: (x, w.T.contiguous().T, b), id="transposed w"),
        pytest.param(lambda x, w, b: (x, w[:16], b[:16]), id="another shape"),
        pytest.param(lambda x, w, b: (x, w, b.repeat(2)[::2]), id="strided bias"),
        pytest.param(
            lambda x, w, b: (x.half(), w.half(), b.half()), id="another dtype"
        ),
    ],
)
def test_other_calls_are_stocks(device, change):
    weights = make_weights(32, 128, BF16, device)
    x, weight, bias = change(
        tokens(2, 128, BF16, device), weights.values, weights.values[0, :32]
    )
    before = PATH.calls.copy()
    with installed(weights, BF16):
        output = hooks.unquantized(SimpleNamespace(weight=weight), x, bias)
    assert torch.equal(output, torch.nn.functional.linear(x, weight, bias))
    assert PATH.calls == before


@pytest.mark.parametrize("plan", [None, {}])
def test_an_eager_prefill_takes_the_short_way_unless_vllm_has_a_plan(
    device, monkeypatch, plan
):
    layer = torch.nn.Linear(128, 32, False, device, BF16).requires_grad_(False)
    monkeypatch.setattr(skinny_gemm_plans, "get_skinny_gemm_plan", lambda *_: plan)
    maybe_use_skinny_gemm(layer)
    x = tokens(65, 128, BF16, device)
    output, entered = hooks_called(hooks.unquantized, layer, x, None)
    assert torch.equal(output, layer(x))
    assert (entered == {"unquantized"}) == (plan is None)


def test_one_traced_graph_serves_few_tokens_and_many(device):
    weights, graphs = make_weights(32, 128, BF16, device), []
    layer = SimpleNamespace(weight=weights.values)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    traced = torch.compile(
        lambda x: hooks.unquantized(layer, x, None),
        backend=backend,
        fullgraph=True,
        dynamic=True,
    )
    with installed(weights, BF16):
        for count, calls in ((64, 0), (4, 1), (9, 0)):
            x, before = tokens(count, 128, BF16, device), PATH.calls["gemv"]
            assert weights.error(traced(x), x) < TOLERANCE
            assert PATH.calls["gemv"] == before + calls
    assert len(graphs) == 1


def test_inductors_code_calls_it_without_the_dispatcher(device):
    weights = make_weights(32, 128, BF16, device)
    layer, bias = SimpleNamespace(weight=weights.values), weights.values[0, :32].clone()

    def model(x):
        """The first input is computed, and in another order than the kernel's."""
        first = hooks.unquantized(layer, (2 * x.T).T, None)
        return first, hooks.unquantized(layer, x, bias).neg()

    hooks.bypass_the_dispatcher()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with installed(weights, BF16), config.patch(fx_graph_cache=False):
        _, (code,) = run_and_get_code(compiled, tokens(99, 128, BF16, device))
        for count, calls in ((8, 2), (65, 0)):
            x, before = tokens(count, 128, BF16, device), PATH.calls["gemv"]
            (first, second), entered = hooks_called(compiled, x)
            assert bool(entered) == bool(calls)
            assert PATH.calls["gemv"] == before + calls
            assert weights.error(first, 2 * x) < TOLERANCE
            assert weights.error(-second, x, bias) < TOLERANCE
    assert code.count("extern_kernels.vllm_linear_gemv(") == 2


def test_inductors_code_needs_no_symbol_for_the_number_of_tokens(device):
    """A piece of a split graph may have no input that holds it."""
    weight, x = make_weights(32, 128, BF16, device).values, tokens(9, 128, BF16, device)

    def backend(graph, _):
        (size,) = (each for each in graph.graph.nodes if each.type is torch.SymInt)
        graph.graph.erase_node(size)
        graph.recompile()
        tensors = graph.graph.find_nodes(op="placeholder")
        fakes = [each.meta["example_value"] for each in tensors]
        piece = torch._inductor.compile(graph, fakes)
        return lambda *inputs: piece(*filter(torch.is_tensor, inputs))

    layer, x = SimpleNamespace(weight=weight), x.contiguous()
    torch._dynamo.mark_dynamic(x, 0)
    hooks.bypass_the_dispatcher()
    compiled = torch.compile(
        lambda x: hooks.unquantized(layer, x, None), backend=backend
    )
    with config.patch(fx_graph_cache=False, size_asserts=False):
        assert torch.equal(compiled(x), torch.nn.functional.linear(x, weight))


@pytest.mark.parametrize(("shape", "skinny"), [((65, 2), False), ((130,), True)])
def test_inductor_leaves_other_products_to_the_function(device, shape, skinny):
    weights = make_weights(32, 128, BF16, device)
    layer = SimpleNamespace(weight=weights.values, use_skinny_gemm=skinny)
    x = tokens(130, 128, BF16, device).contiguous().view(*shape, 128)
    hooks.bypass_the_dispatcher()
    compiled = torch.compile(lambda x: hooks.unquantized(layer, x, None))
    with config.patch(fx_graph_cache=False):
        compiled(x)
    output, entered = hooks_called(compiled, x)
    assert "_unquantized" in entered
    assert torch.equal(output, torch.nn.functional.linear(x, weights.values))


@pytest.mark.parametrize("stored", [BF16, FP8])
def test_every_candidate_compiles_for_hopper(stored):
    weights = make_weights(1536, 7168, stored, "cpu")
    block = [128, 128] if weights.block else None
    matrix = row_major(weights.values, BF16, weights.scales, block)
    ranges = (
        linear_kernel.candidates(matrix.stored, BF16, h200(), False, n)
        for n in linear_kernel.SIZES
    )
    for each in (each for own in ranges for each in own):
        assert (
            b"linear_gemv"
            in nvrtc.Program(each.source(), each.directories(), h200()).binary
        )


def test_prologues_and_epilogues_compose(device):
    class Composed(linear_kernel.Kernel):
        def constants(self):
            own = super().constants()
            finish = own["Finish"].removesuffix(">") + ", Relu>"
            return own | {"Prologue": "Negated<Plain<T>>", "Finish": finish}

        def source(self):
            return super().source().replace("using T", MORE_OPERATIONS + "using T", 1)

    weights, x = make_weights(32, 128, BF16, device), tokens(3, 128, BF16, device)
    matrix, bias = row_major(weights.values, BF16), weights.values[0, :32].clone()
    with kernels_on(device) as card:
        plain = linear_kernel.candidates(matrix.stored, BF16, card)[0]
        output = Composed(**vars(plain))(matrix, x, bias)
        assert torch.equal(output, plain(matrix, -x, bias).relu()) and output.any()


@pytest.fixture
def start(device, cache, monkeypatch):
    """Calibrate one layer. The clock says that the GEMV wins up to two tokens."""
    weights = make_weights(32, 128, BF16, device)
    matrix = row_major(weights.values, BF16)
    method = SimpleNamespace(apply=lambda _, x, bias: x @ weights.values.T)
    layers = [Layer(SimpleNamespace(quant_method=method), matrix)]

    def clock(arms):
        for calls in arms:
            calls[0]()
        run.timed += 1
        ours = 3 if run.timed % 4 in (1, 2) else 9
        return [[1], [6], *[[ours]] * (len(arms) - 2)]

    def run():
        with kernels_on(device) as card, mock.patch.dict(hooks.kernels, clear=True):
            offered = [tuning.Linears(Kind(matrix.stored, BF16), layers, card)]
            tuner.tune(PATH, lambda *_: offered, VllmConfig(), None)
            return [m for *_, m in hooks.kernels]

    run.timed, run.method = 0, method
    set_clock(monkeypatch, clock)
    return run


def test_only_a_first_start_is_timed(start, log):
    assert (start(), start(), start.timed) == ([1, 2], [1, 2], 4)
    assert "Linear GEMV for bf16 N=32 K=128: M=1, 2." in log.text


@pytest.mark.parametrize("ours", [1, 0.5])
def test_a_time_of_zero_or_less_neither_wins_nor_is_saved(
    start, monkeypatch, tmp_path, ours
):
    """The first arm is taken off the others."""

    def clock(arms):
        return [[1], [6], *[[ours]] * (len(arms) - 2)]

    set_clock(monkeypatch, clock)
    assert start() == []
    assert not list(tmp_path.glob("overlay/*.json"))


def test_each_wider_kernel_serves_the_tokens_up_to_a_size_that_it_wins():
    stored = row_major(make_weights(32, 128, BF16, "cpu").values, BF16).stored
    with mock.patch.dict(hooks.kernels, clear=True):
        for most, speedups in ((16, {16: [2]}), (64, {32: [1], 64: [2]})):
            linears = tuning.Linears(Kind(stored, BF16, most_tokens=most), [], h200())
            said = linears.attach(None, speedups)
        served = {m: each.most_tokens for (*_, m), each in hooks.kernels.items()}
    assert served == dict.fromkeys(range(9, 17), 16) | dict.fromkeys(range(33, 65), 64)
    assert said == "M=33 to 64"


def test_always_takes_every_size_with_no_timing(start, monkeypatch):
    monkeypatch.setenv("VLLM_OVERLAY_LINEAR_GEMV", "always")
    assert (start(), start.timed) == ([*range(1, 9)], 0)


def test_every_start_checks_the_layout(start, log):
    assert start()
    right = start.method.apply
    start.method.apply = lambda *call: right(*call).flip(1)
    assert start() == []
    assert "does not give what the weights' layout implies" in log.text


def test_a_kernel_that_is_wrong_is_not_used(start, monkeypatch, log):
    right = linear_kernel.Kernel.__call__
    monkeypatch.setattr(
        linear_kernel.Kernel, "__call__", lambda *call: right(*call) * 1.02
    )
    assert start() == []
    assert "further from FP32" in log.text


def test_a_rank_that_fails_keeps_all_on_stock(start, monkeypatch, log):
    beside_a_rank(monkeypatch, dict.fromkeys)
    assert start() == []
    assert "another rank does not run it" in log.text


@pytest.mark.parametrize("most", [8, 16])
def test_on_another_gpu_a_start_checks_every_number_of_tokens(monkeypatch, most):
    monkeypatch.setenv("VLLM_OVERLAY_OTHER_GPUS", "1")
    weights, counts = make_weights(32, 128, BF16, "cpu"), set()
    matrix = row_major(weights.values, BF16)

    def exact(x):
        return x.float() @ weights.values.float().T

    def gemv(kernel, x):
        counts.add(len(x))
        return exact(x) * (1.1 if len(x) == most - 1 else 1)

    layer = SimpleNamespace(
        module=None, matrix=matrix, exact=exact, stock=exact, gemv=gemv
    )
    linears = tuning.Linears(
        Kind(matrix.stored, BF16, most_tokens=most), [layer], h200()
    )
    for capability, is_caught in ((90, False), (86, True)):
        with card(capability):
            assert any([fails for fails, _ in Tunable.checks(linears)]) == is_caught
    assert counts >= set(linear_kernel.served_tokens(most))
