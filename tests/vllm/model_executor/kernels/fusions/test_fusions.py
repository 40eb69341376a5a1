# SPDX-License-Identifier: Apache-2.0
"""The small kernels, and their neighbours that take over. With no GPU, on the CPU."""

from functools import wraps
from types import SimpleNamespace

import pytest
import torch

from tests.marks import is_offered

if not is_offered("step-fusions"):
    pytest.skip("this vLLM has no step-fusions", allow_module_level=True)

from tests.cards import beside_a_rank, card
from tests.vllm.model_executor.kernels.fusions.graphs import in_a_graph, installed
from vllm import ir
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.model_executor.kernels.attention.decode.launch import Heads
from vllm.model_executor.kernels.attention.decode.tuning import kernels_for
from vllm.model_executor.kernels.decode_gdn.launch import Gdn
from vllm.model_executor.kernels.decode_gdn.trial import random_step, random_weights
from vllm.model_executor.kernels.fusions import ops, trial, tuning
from vllm.model_executor.kernels.fusions.launch import FP8, Small
from vllm.model_executor.kernels.jit import fusing
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.overlay import tuner
from vllm.overlay.paths.step_fusions import PATH
from vllm.overlay.tunable import errors
from vllm_overlay.harness.cpu_cuda import h200

BF16, FP16 = torch.bfloat16, torch.float16
# One rounding to BF16 gives up to 0.002.
TOLERANCE = 0.003


@pytest.fixture
def fused(device):
    with installed(device) as counts:
        yield counts


def normalized(given):
    return ops.norm(*given[:4], given.epsilon, given.offset)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("tokens", "columns"), [(1, 8192), (3, 2880), (64, 8)])
def test_the_norm_is_no_further_from_fp32_than_stocks(
    device, fused, dtype, tokens, columns
):
    whole = trial.random_norm(tokens, columns, dtype, device)
    for given in (whole, whole._replace(addend=None, offset=0.0)):
        before = PATH.calls["norm"]
        stock = ops.stock_norm(*given[:4], given.epsilon, given.offset)
        for ours, stocks, exact in zip(
            normalized(given), stock, given.exact(), strict=True
        ):
            error = errors(ours.flatten(), exact.flatten())
            assert error <= 1.01 * errors(stocks.flatten(), exact.flatten()) < 0.005
        assert PATH.calls["norm"] == before + 1


@pytest.mark.parametrize(
    ("tokens", "columns", "change"),
    [
        (65, 64, lambda _: {}),
        (2, 12, lambda _: {}),
        (2, 8200, lambda _: {}),
        (2, 64, lambda own: {"weight": own.weight.float()}),
        (2, 64, lambda own: {"weight": own.weight.repeat(2)[1:65]}),
        (2, 64, lambda own: {"residual": own.residual.repeat(1, 2)[:, :64]}),
    ],
)
def test_other_norms_are_stocks(device, fused, tokens, columns, change):
    given = trial.random_norm(tokens, columns, BF16, device)
    given, before = given._replace(**change(given)), PATH.calls["norm"]
    assert errors(normalized(given)[0], given.exact()[0]).max() < 0.006
    assert PATH.calls["norm"] == before


@torch.library.custom_op("zeroing::silu_and_mul", mutates_args=["out"])
def _zero(out: torch.Tensor, x: torch.Tensor) -> None:
    out.zero_()


def activated(x, op=torch.ops.zeroing.silu_and_mul):
    """Through vLLM's layer, whose own kernel is left out."""
    return SiluAndMul.forward_cuda(SimpleNamespace(op=op), x)


def test_a_wrapper_on_the_activations_operator_runs(device, fused):
    op, x = torch.ops.zeroing.silu_and_mul, trial.random_norm(2, 64, BF16, device).x
    assert activated(x).any()
    assert not activated(x, wraps(op)(lambda *given: op(*given))).any()


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("tokens", "columns"), [(1, 17408), (3, 1032), (64, 8)])
def test_the_activation_is_vllms_in_fp32(device, fused, dtype, tokens, columns):
    x = trial.random_norm(tokens, 2 * columns, dtype, device).x * 3
    x[0, :2] = torch.tensor([-200, -88.5])
    before, exact = PATH.calls["activation"], SiluAndMul.forward_native(x.float())
    assert errors(activated(x).flatten(), exact.flatten()) < TOLERANCE
    assert PATH.calls["activation"] == before + 1


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.repeat(40, 1),
        lambda x: x[:, :24].contiguous(),
        lambda x: x[:, :32],
        lambda x: x.flatten()[4:68].view(1, 64),
        lambda x: x[None],
        lambda x: x.float(),
    ],
)
def test_other_activations_are_stocks(device, fused, change):
    assert not activated(change(trial.random_norm(2, 64, BF16, device).x)).any()


@pytest.mark.parametrize(
    ("size", "rotated"), [(64, 64), (128, 32), (256, 256), (80, 40)]
)
@pytest.mark.parametrize(
    "change",
    [
        lambda _: {},
        lambda _: {"is_neox": False, "offset": 1.0},
        lambda own: {
            "query_weight": None,
            "key_weight": None,
            "table": own.table.float(),
        },
    ],
)
def test_the_rope_is_vllms_in_fp32(device, fused, size, rotated, change):
    rope = trial.random_rope(3, BF16, device, size, rotated)
    rope, before = rope._replace(**change(rope)), PATH.calls["rope"]
    for ours, exact in zip(ops.rope(*rope), trial.exact_rope(rope), strict=True):
        assert errors(ours, exact).max() < TOLERANCE
    assert PATH.calls["rope"] == before + 1


def test_queries_in_fp8_saturate(device, fused):
    scale = torch.tensor(0.004, device=device)
    rope = trial.random_rope(3, BF16, device)._replace(query_scale=scale)
    expected = (trial.exact_rope(rope)[0] / scale).clamp(-448, 448).to(FP8).float()
    queries = ops.rope(*rope)[0].float()
    assert queries.abs().max() == 448
    assert (queries == expected).float().mean() > 0.995


def write_after_rope(device, is_fp8, between=lambda keys: keys):
    """A call, and the cache that it fills. The second of three tokens is padding."""
    rope, shape = (
        trial.random_rope(3, BF16, device),
        Heads(BF16, 6, 2, 128, None, is_fp8),
    )
    writer = kernels_for(shape, h200(), 4)
    cache = torch.zeros(3, 16, 2, 256, device=device).to(shape.cached).transpose(1, 2)
    values = rope.queries[:, :256].unflatten(1, (2, 128))
    slots = torch.tensor([37, -1, 5], device=device)
    scales = torch.tensor([0.5, 0.01, 0.25], device=device)
    layer = SimpleNamespace(_k_scale=scales[:2], _v_scale=scales[2])

    def call():
        queries, keys = ops.rope(*rope)
        assert writer.write(layer, between(keys).view(3, 2, 128), values, cache, slots)
        return queries, keys, cache

    return call


@pytest.mark.parametrize("is_fp8", [False, True])
def test_the_rope_writes_the_cache_bit_for_bit(device, fused, is_fp8):
    expected = write_after_rope(device, is_fp8)()
    assert not fused and expected[2].float().count_nonzero() > 1000
    outputs = in_a_graph(write_after_rope(device, is_fp8), device)
    assert fused == {"cache write in rope": 1}
    for ours, apart in zip(outputs, expected, strict=True):
        assert torch.equal(ours.float(), apart.float())


def test_other_keys_are_written_by_themselves(device, fused):
    others = torch.ones(3, 256, dtype=BF16, device=device)
    write_after_rope(device, False)()
    cache = in_a_graph(write_after_rope(device, False, lambda _: others), device)[2]
    assert not fused and cache[0, :, 5, :128].eq(1).all()


@pytest.mark.parametrize("case", ["kernel between", "off"])
def test_only_the_last_kernel_takes_over(device, fused, monkeypatch, case):
    other = Gdn(BF16, 256, 1, 1)
    given = random_weights(other, device), random_step(other, 1, device)
    readers = other.new_readers(device)
    other(*given, readers)

    def between(keys):
        if case == "kernel between":
            other(*given, readers)
        return keys

    if case == "off":
        monkeypatch.setattr(fusing, "count", None)
    expected = write_after_rope(device, False)()[2]
    assert torch.equal(
        in_a_graph(write_after_rope(device, False, between), device)[2], expected
    )
    assert not fused


@pytest.mark.gpu
def test_a_change_by_one_of_torchs_kernels_is_not_missed(fused):
    expected = write_after_rope("cuda", False, torch.neg_)()[2]
    cache = in_a_graph(write_after_rope("cuda", False, torch.neg_), "cuda")[2]
    assert torch.equal(cache, expected) and not fused


def test_a_note_of_another_graph_is_not_taken(device, fused):
    rope = trial.random_rope(3, BF16, device)
    in_a_graph(lambda: ops.rope(*rope), device)
    assert in_a_graph(lambda: fusing.last(fusing.MakesKeys), device) is None


def test_a_padded_tokens_nan_stays_its_own(device, fused):
    given, rope = (
        trial.random_norm(2, 384, BF16, device),
        trial.random_rope(2, BF16, device),
    )
    given.x[1], rope.queries[1], rope.keys[1] = torch.nan, torch.nan, torch.nan
    for output in (*normalized(given), *ops.rope(*rope)):
        assert output[0].isfinite().all() and output[1].isnan().all()


def engine(**compilation):
    config = VllmConfig()
    config.model_config = SimpleNamespace(dtype=BF16)
    own = {"mode": CompilationMode.NONE, "cudagraph_mode": CUDAGraphMode.FULL}
    vars(config.compilation_config).update(own | compilation)
    return config


@pytest.fixture
def start(device, fused, monkeypatch):
    """Whether a worker would fuse."""
    monkeypatch.setattr(tuner, "trying", lambda _: torch.inference_mode())

    def run(capability=90, **compilation):
        # As DeepSeek-V4.1's first weights are, when its vision tower is left out.
        model, config = torch.nn.Linear(1, 1, device="meta"), engine(**compilation)
        config.device_config.device = torch.device(device)
        with card(capability):
            tuner.tune(PATH, tuning.offer, config, model)
        assert bool(ops.kernels) == bool(fusing.count)
        return bool(ops.kernels)

    with ir.ops.fused_add_rms_norm.set_priority(["native"]):
        yield run


def test_a_start_turns_it_on_where_there_are_graphs(start, monkeypatch, log):
    assert start()
    assert "bfloat16: any norm after a residual add, for up to 64 tokens." in log.text
    assert ir.ops.fused_add_rms_norm.get_priority() == ["native"]
    assert not start(capability=100)
    assert not start(cudagraph_mode=CUDAGraphMode.NONE)
    monkeypatch.setenv("VLLM_OVERLAY_STEP_FUSIONS", "0")
    assert not start()


def test_it_names_no_part_that_the_model_lacks(start):
    PATH.decisions.clear()
    assert start(mode=CompilationMode.VLLM_COMPILE)
    assert [each.route for each in PATH.decisions] == ["norm"]


def test_a_model_that_is_not_compiled_gets_the_norm_from_its_ir_op(
    start, device, monkeypatch
):
    op = ir.ops.fused_add_rms_norm
    monkeypatch.setattr(op.impls["vllm_c"], "supported", True)
    with op.set_priority(["vllm_c", "native"]):
        assert start()
        given, before = trial.random_norm(2, 64, BF16, device), PATH.calls["norm"]
        layer = SimpleNamespace(weight=given.weight, pass_weight_add=True)
        vars(layer).update(variance_epsilon=0.5, variance_size_override=None)
        normed, _ = RMSNorm.forward_native(layer, given.x, given.residual)
        large = given.x.repeat(40, 1)
        assert op.dispatch(large, large, given.weight, 0.5).provider == "vllm_c"
    assert PATH.calls["norm"] == before + 1
    assert (
        errors(normed, given._replace(addend=None, offset=0).exact()[0]).max()
        < TOLERANCE
    )


@pytest.mark.parametrize("field", ["epsilon", "offset"])
def test_wrong_kernels_are_not_used(start, monkeypatch, log, field):
    right = Small.normalize
    monkeypatch.setattr(
        Small, "normalize", lambda own, norm: right(own, norm._replace(**{field: 0.0}))
    )
    assert not start()
    assert "it is further from FP32" in log.text


def test_a_rank_that_fails_keeps_all_on_stock(start, monkeypatch):
    beside_a_rank(monkeypatch, dict.fromkeys)
    assert not start()
