# SPDX-License-Identifier: Apache-2.0
"""The shared expert's GEMV, on the models' own modules."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch

from vllm import distributed, envs
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.dispatch.eligibility import LINEAR_KERNELS
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.platforms import PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_overlay.harness import models
from vllm_overlay.harness.fp8 import dequantize, random_weight
from vllm_overlay.harness.timing import capture
from vllm_overlay.suites.moe_dispatch.inputs import make_batch
from vllm_overlay.suites.moe_dispatch.layer import make_layer
from vllm_overlay.suites.moe_dispatch.oracle import MAX_ERROR, relative_error

HIDDEN, INNER = 256, 384
NO_STREAM = "VLLM_DISABLE_SHARED_EXPERTS_STREAM"
FP8 = Fp8Config(True, weight_block_size=[128, 128])


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    work = tmp_path_factory.mktemp("shared")
    models.write_config(work, models.SMALL)
    config = VllmConfig()
    config.model_config = ModelConfig(str(work), skip_tokenizer_init=True)
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(1, 0, f"file://{work}/rank", 0, "gloo")
        distributed.initialize_model_parallel()
    yield config
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


@pytest.fixture
def build(config, device):
    """Build an MLP as its model does, and load it. A CPU gets a GPU's linear kernel."""
    kernel = next(each for each in LINEAR_KERNELS if "Triton" in each.__name__)
    random = torch.Generator(device).manual_seed(0)

    def build(kind=DeepseekV2MLP, quantization=FP8, gated=False):
        with set_default_torch_dtype(torch.bfloat16), torch.device(device):
            gate = {"expert_gate": ReplicatedLinear(HIDDEN, 1, False)} if gated else {}
            mlp = kind(HIDDEN, INNER, "silu", quantization, False, **gate)
        for layer in (each for each in mlp.modules() if hasattr(each, "weight")):
            if hasattr(layer, "weight_scale_inv"):
                pair = random_weight(layer.weight.shape, random)
                layer.weight.data, layer.weight_scale_inv.data = pair
            else:
                layer.weight.data.normal_(0, HIDDEN**-0.5, generator=random)
            layer.quant_method.process_weights_after_loading(layer)
        return mlp

    with (
        mock.patch.dict(
            linear._POSSIBLE_FP8_BLOCK_KERNELS, {PlatformEnum.CPU: [kernel]}
        ),
        mock.patch.object(kernel, "is_supported", lambda *_: (True, None)),
        # vLLM's CPU platform turns the stream off whenever a config is built.
        mock.patch.dict(envs.environment_variables, {NO_STREAM: lambda: False}),
        set_current_vllm_config(config),
        torch.no_grad(),
    ):
        yield build


def profiled(mlp, weights, backend="gemv"):
    """vLLM's holder of `mlp`, after the routed experts' first call."""
    layer = make_layer(weights, backend)
    layer.kernel.impl.apply = lambda **_: None
    shared = SharedExperts(mlp, layer.kernel.moe_config, False, lambda: False)
    layer(make_batch(weights, 100), shared_experts=shared)
    return shared


def in_fp32(mlp, token):
    """The module's own forward, with each linear layer replaced by an exact one."""
    exact = copy.copy(mlp)
    exact._modules = {}
    for name, layer in mlp.named_children():
        if name == "act_fn":
            exact.act_fn = layer.forward_native
            continue
        weight = layer.weight.float()
        if hasattr(layer, "weight_scale_inv"):
            weight = dequantize(layer.weight, layer.weight_scale_inv)
        setattr(exact, name, lambda x, weight=weight: (x @ weight.T, None))
    return exact.forward(token.float())


@pytest.mark.parametrize(
    ("kind", "gated"),
    [(DeepseekV2MLP, False), (Qwen3MoeMLP, False), (Qwen3MoeMLP, True)],
)
def test_one_token_matches_the_modules_forward(build, weights, kind, gated, log):
    mlp = build(kind, gated=gated)
    gemv = profiled(mlp, weights).gemv
    token = make_batch(weights, 1).hidden_states
    assert relative_error(gemv(token), in_fp32(mlp, token)) < MAX_ERROR
    assert gemv.calls == 1
    assert "GEMV for the shared expert" in log.text


def test_a_reload_frees_nothing_that_a_graph_points_at(build, weights):
    """vLLM then builds the routed experts' kernel anew, and keeps the shared one."""
    shared = profiled(build(), weights)
    constants = [weakref.ref(shared.gemv._weight), weakref.ref(shared.gemv._id)]
    reloaded = make_layer(weights, "gemv")
    reloaded(make_batch(weights, 1), shared_experts=shared)
    gc.collect()
    assert [each().item() for each in constants] == [1, 0]


def test_other_calls_run_the_module(build, weights):
    mlp = build()
    gemv = profiled(mlp, weights).gemv
    gemv.mlp = lambda _: "stock"
    tokens = make_batch(weights, 2).hidden_states
    for other in (tokens, tokens[:1].half(), tokens.view(1, -1)[:, ::2]):
        assert gemv(other) == "stock"
    assert gemv.calls == 0


@pytest.mark.parametrize("part", ["", "down_proj", "act_fn"])
def test_a_hook_that_comes_after_the_start_is_not_skipped(build, weights, part):
    mlp = build()
    gemv, token = profiled(mlp, weights).gemv, make_batch(weights, 1).hidden_states
    hook = mlp.get_submodule(part).register_forward_hook(print)
    with hook, mock.patch.object(gemv, "mlp", lambda _: "stock"):
        assert gemv(token) == "stock"
    assert torch.is_tensor(gemv(token))


class Subclass(DeepseekV2MLP):
    pass


def transpose_scales(mlp):
    scales = mlp.down_proj.weight_scale_inv
    scales.data = scales.T.contiguous().T


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"kind": Subclass}, None, "it is a Subclass"),
        ({"quantization": None}, None, "vLLM chose UnquantizedLinearMethod"),
        ({}, lambda mlp: setattr(mlp, "act_fn", torch.nn.GELU()), "not SiLU"),
        ({}, lambda mlp: setattr(mlp.down_proj, "reduce_results", True), "reduces"),
        ({}, lambda mlp: mlp.down_proj.register_forward_hook(print), "has a hook"),
        ({}, transpose_scales, "not E4M3 with FP32 scales"),
    ],
)
def test_what_it_does_not_know_stays_stock(
    build, weights, log, options, change, reason
):
    mlp = build(**options)
    if change:
        change(mlp)
    assert profiled(mlp, weights).gemv is None
    assert reason in log.text


@pytest.mark.parametrize(
    ("variable", "value"),
    [(NO_STREAM, True), ("VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", 0)],
)
def test_it_stays_stock_without_the_second_stream(build, weights, log, variable, value):
    envs.environment_variables[variable] = lambda: value  # `build` restores it.
    assert profiled(build(), weights).gemv is None
    assert "its stream is turned off" in log.text


@pytest.mark.parametrize("bound", [0, 1])
def test_it_follows_the_routed_experts_table(build, weights, calibrate, bound):
    calibrate(eager=bound, captured=1)
    assert bool(profiled(build(), weights, "auto").gemv) == bool(bound)
    assert profiled(build(), weights, "upstream").gemv is None


@pytest.mark.gpu
def test_vllms_second_stream_replays_it_and_beats_stocks_error(build, weights):
    mlp = build(Qwen3MoeMLP, gated=True)
    shared = profiled(mlp, weights)
    token = make_batch(weights, 1).hidden_states

    def forward():
        assert shared.maybe_forward_async(token * 2)
        shared.wait()
        return shared.output

    graph, (output,) = capture([forward])
    assert shared.gemv.calls == 2
    token.copy_(make_batch(weights, 1, seed=1).hidden_states)
    graph.replay()
    assert torch.equal(output, shared.gemv(token * 2))
    exact = in_fp32(mlp, token * 2)
    assert relative_error(output, exact) < relative_error(mlp(token * 2), exact)
