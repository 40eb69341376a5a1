# SPDX-License-Identifier: Apache-2.0
"""Which calls take the GEMV, and the reason that is logged for the rest."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.sandbox import RELEASE
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.dispatch import plan, table
from vllm.model_executor.layers.fused_moe.dispatch.gemv import MAX_TOKENS
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize.naive_dp_ep import (
    MoEPrepareAndFinalizeNaiveDPEPModular,
)
from vllm.overlay.paths.moe_dispatch import moe_table_directories
from vllm_overlay.harness.timing import capture
from vllm_overlay.suites.moe_dispatch import table_file
from vllm_overlay.suites.moe_dispatch.inputs import MORE_SHAPES, SHAPES, make_batch
from vllm_overlay.suites.moe_dispatch.layer import make_layer

ONE_RANK = FusedMoEParallelConfig.make_no_parallel()
SHIPPED = moe_table_directories()[1]
STOCK = object()


class RepackedExperts(TritonExperts):
    pass


def reaches_stock(layer, batch, **overrides):
    """Call the layer, and stop where stock would begin to compute."""
    if (own := layer.kernel.dispatch_plan) is None:
        layer.kernel.impl.apply = lambda **_: STOCK
        return layer(batch, **overrides) is STOCK

    # Not in `impl.apply`, where the plan would take it for a wrapper.
    def try_apply(*arguments):
        output = type(own).try_apply(own, *arguments)
        return STOCK if output is None else output

    own.try_apply = try_apply
    return layer(batch, **overrides) is STOCK


@pytest.mark.parametrize(
    ("part", "method"),
    [
        ("impl", "apply"),
        ("prepare_finalize", "prepare"),
        ("fused_experts", "activation"),
    ],
)
def test_a_wrapper_on_stocks_way_is_not_skipped(weights, log, part, method):
    layer, batch = make_layer(weights, "gemv"), make_batch(weights, 1)
    assert not reaches_stock(layer, batch)
    with mock.patch.object(getattr(layer.kernel, part), method):
        assert reaches_stock(layer, batch)
    assert f".{method} is wrapped or replaced" in log.text
    assert not reaches_stock(layer, batch)


def test_auto_follows_the_table(weights, calibrate, log):
    calibrate(eager=1, captured=2)
    layer = make_layer(weights)
    assert not reaches_stock(layer, make_batch(weights, 1))
    assert reaches_stock(layer, make_batch(weights, 2))
    assert layer.gemv_calls == 1
    make_layer(weights)
    assert log.text.count("GEMV up to M=2 in CUDA graphs and M=1 in eager") == 1


@pytest.mark.gpu
def test_captured_calls_have_their_own_window(weights, calibrate):
    calibrate(eager=0, captured=2)
    layer = make_layer(weights)
    for num_tokens, calls in ((3, 0), (2, 1)):
        batch = make_batch(weights, num_tokens)
        capture([lambda batch=batch: layer(batch)])
        assert layer.gemv_calls == calls


def test_a_neighbouring_shape_is_not_borrowed(weights, calibrate, log):
    calibrate(4, 4, replace(weights.shape, experts=weights.shape.experts + 1))
    assert reaches_stock(make_layer(weights), make_batch(weights, 1))
    assert "stock, because this shape is not calibrated" in log.text
    assert "`vllm-overlay calibrate --shape 16,128,256,2`" in log.text


def test_a_users_table_comes_before_the_shipped_one(tmp_path, monkeypatch):
    device, (first, second, *_) = "NVIDIA H200", SHAPES.values()
    monkeypatch.setenv("VLLM_OVERLAY_MOE_TABLES", str(tmp_path))
    path = table_file.save(tmp_path, device, first, table.Window(0, 1))
    assert table.find_window(device, first) == table.Window(0, 1)
    assert (
        table.find_window(device, second) == table.load_table(SHIPPED, device)[second]
    )
    path.write_text("{")
    table.load_table.cache_clear()
    assert table.find_window(device, second) == table.Window(0, 0)


def test_a_tables_file_can_be_named_in_place_of_its_directory(tmp_path, monkeypatch):
    device, file, shape = "NVIDIA H200", tmp_path / "mine.json", SHAPES["qwen3-30b"]
    monkeypatch.setenv("VLLM_OVERLAY_MOE_TABLES", str(file))
    key = envs.compile_factors()
    table_file.prepare(file, device)
    assert table_file.save(file, device, shape, table.Window(0, 1)) == file
    assert table.find_window(device, shape) == table.Window(0, 1)
    assert envs.compile_factors() != key


def test_tables_but_not_their_location_are_in_the_compile_cache_key(
    calibrate, tmp_path, monkeypatch
):
    keys = [envs.compile_factors()]
    monkeypatch.setenv("VLLM_OVERLAY_MOE_TABLES", str(tmp_path / "elsewhere"))
    assert envs.compile_factors() == keys[0]
    monkeypatch.setenv("VLLM_OVERLAY_MOE_TABLES", str(tmp_path))
    for bound in (1, 2):
        calibrate(bound, bound)
        assert envs.compile_factors() not in keys
        keys.append(envs.compile_factors())


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: json.dumps(json.loads(text) | {"version": 2}),
        lambda text: json.dumps(json.loads(text) | {"device": "other"}),
        lambda text: text.replace('"eager": 4', '"eager": 5'),
        lambda text: text.replace('"eager": 4', '"eager": "4"'),
        lambda text: text.replace("null", '{"min": 4, "max": 512}'),
        lambda text: text.replace("null", '{"min": 512}'),
        lambda text: text.replace("null", "512"),
        lambda text: text.replace('"top_k": 2', '"top_k": 2.5'),
    ],
)
def test_an_unusable_table_warns_and_runs_stock(weights, calibrate, log, damage):
    path = calibrate(4, 4)
    path.write_text(damage(path.read_text()))
    assert reaches_stock(make_layer(weights), make_batch(weights, 1))
    assert f"cannot use the calibration table {path}" in log.text


def test_a_table_without_a_deep_gemm_field_opens_whole():
    shape = {"experts": 128, "intermediate": 768, "hidden": 2048, "top_k": 8}
    entry = {"shape": shape, "gemv_max_m": {"eager": 3, "captured": 4}}
    stored = {"version": 1, "device": "GPU", "entries": [entry]}
    assert table.parse_table(stored, "GPU") == {SHAPES["qwen3-30b"]: table.Window(3, 4)}


def test_shipped_tables_cover_the_benchmark_shapes():
    paths = list(SHIPPED.glob("dispatch-*.json"))
    assert len(paths) >= 2
    for path in paths:
        device = json.loads(path.read_text())["device"]
        windows = table.load_table(SHIPPED, device)
        for shape in (SHAPES | MORE_SHAPES).values():
            assert windows[shape].captured >= 1


def test_upstream_rolls_back_a_calibrated_layer(weights, calibrate, log):
    calibrate(4, 4)
    assert make_layer(weights, "upstream").kernel.dispatch_plan is None
    assert "VLLM_OVERLAY_MOE_BACKEND is upstream" in log.text


@pytest.mark.parametrize("num_tokens", [0, MAX_TOKENS + 1])
def test_forcing_leaves_empty_and_large_calls_to_stock(weights, num_tokens):
    assert reaches_stock(make_layer(weights, "gemv"), make_batch(weights, num_tokens))


def offloading():
    config = VllmConfig()
    config.offload_config.uva.cpu_offload_gb = 1
    return config


def moe(**options):
    return lambda: {"moe_options": options}


def quant(**options):
    return lambda: {"quant_options": options}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (moe(is_lora_enabled=True), "LoRA"),
        (moe(moe_parallel_config=replace(ONE_RANK, use_ep=True)), "expert parallel"),
        (moe(activation=MoEActivation.GELU), "not SiLU"),
        (moe(has_bias=True), "biases"),
        (moe(intermediate_size=192), "not a multiple of 128"),
        (quant(w2_bias=torch.ones(16, 256)), "biases"),
        (quant(gemm1_alpha=1.702), "alpha or a beta"),
        (quant(block_shape=None), "per tensor"),
        (quant(block_shape=[64, 64]), "block shape is [64, 64]"),
        (quant(a1_scale=torch.ones(1)), "static"),
        (quant(w1_scale=torch.ones(16, 2, 2).mT), "scales are not FP32 in the"),
        (quant(w2_scale=torch.ones(16, 2, 1).byte()), "scales are not FP32 in the"),
        (lambda: {"dtype": torch.float32}, "not 16-bit"),
        (lambda: {"experts": RepackedExperts}, "vLLM chose RepackedExperts"),
        (lambda: {"vllm_config": offloading()}, "offloaded"),
    ],
)
def test_forcing_does_not_skip_the_layer_checks(weights, log, options, reason):
    assert make_layer(weights, "gemv", **options()).kernel.dispatch_plan is None
    assert reason in log.text.partition("stock, because")[2]


def test_batch_invariance_runs_stock(weights, log, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert make_layer(weights, "gemv").kernel.dispatch_plan is None
    assert "batch invariance" in log.text


def test_all_to_all_runs_stock(weights, log, monkeypatch):
    experts = make_layer(weights, "upstream").kernel.fused_experts
    kernel = plan.mk.FusedMoEKernel(MoEPrepareAndFinalizeNaiveDPEPModular(), experts)
    monkeypatch.setenv("VLLM_OVERLAY_MOE_BACKEND", "gemv")
    assert plan.with_dispatch_plan(kernel).dispatch_plan is None
    assert "all-to-all" in log.text


def offloaded(weight):
    weight = weight.clone()
    weight._vllm_is_uva_offloaded = True
    return weight


def shifted(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view_as(tensor)


@pytest.mark.parametrize(
    ("argument", "change", "reason"),
    [
        ("expert_map", lambda _: torch.arange(16), "expert map"),
        ("apply_router_weight_on_input", lambda _: True, "apply to the input"),
        ("activation", lambda _: MoEActivation.GELU, "not SiLU"),
        ("w1", offloaded, "offloaded"),
        ("w2", lambda w: w.mT.contiguous().mT, "checkpoint's layout"),
        ("hidden_states", lambda x: x.repeat(1, 2)[:, ::2], "not a dense [M, K]"),
        ("hidden_states", shifted, "not a dense [M, K]"),
        ("topk_weights", torch.Tensor.bfloat16, "the routing is not"),
    ],
)
def test_forcing_does_not_skip_the_call_checks(weights, log, argument, change, reason):
    batch = make_batch(weights, 2)
    value = change((vars(weights) | vars(batch)).get(argument))
    assert reaches_stock(make_layer(weights, "gemv"), batch, **{argument: value})
    assert reason in log.text.partition("stock, because")[2]


@pytest.mark.parametrize(
    ("attribute", "reason"),
    [("post_gemm2_hook", "post_gemm2_hook"), ("_lora_context", "LoRA")],
)
def test_what_a_model_attaches_after_loading_runs_stock(
    weights, log, attribute, reason
):
    layer = make_layer(weights, "gemv")
    assert getattr(layer.kernel.fused_experts, attribute) is None
    setattr(layer.kernel.fused_experts, attribute, print)
    assert reaches_stock(layer, make_batch(weights, 1))
    assert reason in log.text


def test_a_deferred_finalize_is_never_replaced(weights, log):
    two_ranks = {
        "moe_parallel_config": replace(ONE_RANK, tp_size=2),
        "intermediate_size": 2 * weights.shape.intermediate,
    }
    layer = make_layer(weights, "gemv", moe_options=two_ranks)
    layer.kernel.moe_config.defer_moe_finalize(max_num_tokens=1)
    assert reaches_stock(layer, make_batch(weights, 1))
    assert "finalize is deferred" in log.text
    assert not reaches_stock(layer, make_batch(weights, 2))


@pytest.mark.skipif(RELEASE == "0.35.0", reason="it has no such option")
def test_experts_that_were_built_to_defer_are_never_replaced(weights, log):
    layer = make_layer(weights, "gemv", experts=TritonExperts)
    assert layer.kernel.fused_experts.defer_finalize is False
    layer.kernel.fused_experts.defer_finalize = True
    assert reaches_stock(layer, make_batch(weights, 1))
    assert "finalize is deferred" in log.text


def test_asking_for_triton_keeps_the_gemv_and_never_brings_deep_gemm(
    weights, calibrate, log
):
    calibrate(1, 1, deepgemm=range(2, 9))
    layer = make_layer(weights, moe_options={"moe_backend": "triton"})
    assert not reaches_stock(layer, make_batch(weights, 1))
    assert reaches_stock(layer, make_batch(weights, 2))
    assert "no DeepGEMM, because --moe-backend names another" in log.text
