# SPDX-License-Identifier: Apache-2.0
"""The mHC kernels through vLLM's function. With no GPU, they run on the CPU."""

import pytest
import torch

from tests.marks import is_offered

if not is_offered("decode-mhc"):
    pytest.skip("this vLLM has no decode-mhc", allow_module_level=True)

from tests.cards import beside_a_rank, card
from vllm.config import VllmConfig
from vllm.model_executor.kernels.decode_mhc import hooks, launch, trial, tuning
from vllm.model_executor.kernels.jit import nvrtc
from vllm.models.deepseek_v4.nvidia.model import DeepseekV4DecoderLayer
from vllm.overlay import tuner
from vllm.overlay.paths.decode_mhc import PATH
from vllm_overlay.harness.cpu_cuda import h200
from vllm_overlay.harness.timing import capture
from vllm_overlay.suites.decode_mhc.inputs import call, installed


def served(inputs, constants=trial.CONSTANTS):
    before = PATH.calls["mhc"]
    with installed(inputs.x.shape[1], inputs.x.device.type):
        outputs = call(inputs, constants)
    assert PATH.calls["mhc"] == before + 1
    return outputs


@pytest.mark.parametrize(("tokens", "hidden"), [(1, 4096), (3, 7168), (16, 256)])
def test_it_gives_the_references_result_each_time(device, tokens, hidden):
    inputs = trial.random_inputs(tokens, hidden, device)
    outputs = served(inputs)
    assert trial.error(outputs, inputs) < trial.TOLERANCE
    assert all(map(torch.equal, outputs, served(inputs)))
    assert all(map(torch.equal, inputs, trial.random_inputs(tokens, hidden, device)))


@pytest.mark.parametrize("iterations", [1, 2, 20])
def test_each_constant_counts(device, iterations):
    inputs = trial.random_inputs(2, 256, device)
    constants = launch.Constants(0.9, 0.2, 0.05, 1.5, iterations, 3.0)
    assert trial.error(served(inputs, constants), inputs, constants) < trial.TOLERANCE


def test_logits_far_apart_stay_finite(device):
    inputs = trial.random_inputs(4, 256, device)
    inputs.biases.mul_(60)
    assert trial.error(served(inputs), inputs) < trial.TOLERANCE


def test_a_padded_tokens_nan_stays_its_own(device):
    inputs = trial.random_inputs(3, 256, device)
    clean = served(inputs)
    inputs.x[1] = torch.nan
    for before, after in zip(clean, served(inputs), strict=True):
        assert torch.equal(before[::2], after[::2])


@pytest.mark.parametrize(
    ("tokens", "hidden", "change"),
    [
        (17, 256, lambda _: {}),
        (0, 256, lambda _: {}),
        (2, 512, lambda _: {}),
        (2, 256, lambda _: {"norm": None}),
        (2, 256, lambda own: {"x": own.x.T.contiguous().T}),
        (2, 256, lambda own: {"norm": own.norm.repeat(2)[1:257]}),
        (2, 256, lambda own: {"residual": own.residual[:, :2].contiguous()}),
        (2, 256, lambda own: {"x": own.x[None], "residual": own.residual[None]}),
    ],
)
def test_other_calls_are_stocks(device, tokens, hidden, change):
    inputs = trial.random_inputs(tokens, hidden, device)
    with installed(256, device):
        changed = inputs._replace(**change(inputs))
        assert hooks.try_post_and_pre(changed, trial.CONSTANTS[:5], 1e-6) is None


@pytest.mark.parametrize("hidden", [4096, 7168])
def test_it_compiles_for_hopper(hidden):
    program = nvrtc.Program(
        launch.Mhc(hidden).source(), launch.Mhc.directories(), h200()
    )
    assert b"mhc_collapse" in program.binary


@pytest.mark.gpu
def test_a_replayed_chain_of_calls_stays_with_tilelangs():
    first = trial.random_inputs(4, 4096, "cuda")

    def chain(step):
        inputs = first
        for _ in range(4):
            residual, post, matrix, x = outputs = step(inputs)
            inputs = inputs._replace(x=x, residual=residual, post=post, matrix=matrix)
        return outputs

    graph, (outputs,) = capture([lambda: chain(served)])
    first.x.neg_()
    graph.replay()
    assert all(map(torch.equal, outputs, chain(served)))
    for ours, stock in zip(outputs, chain(call), strict=True):
        assert (ours - stock).float().norm() < 0.02 * stock.float().norm()


@pytest.fixture
def start(device, monkeypatch):
    """The hidden sizes that a worker with one layer would serve."""

    def run(shape=(24, 1024), kind=DeepseekV4DecoderLayer, capability=90):
        layer = kind.__new__(kind)
        torch.nn.Module.__init__(layer)
        layer.hc_ffn_fn = torch.empty(shape, device=device)
        with installed(0, device), card(capability):
            tuner.tune(PATH, tuning.offer, VllmConfig(), layer)
            return hooks.hidden_sizes

    monkeypatch.setattr(tuning, "why_not_kernels", lambda *_: None)
    return run


def test_a_start_turns_it_on_for_deepseek_v4_alone(start, monkeypatch, log):
    assert start() == {256}
    assert "Decode mHC for a hidden size of 256: up to 16 tokens." in log.text
    assert not start(kind=torch.nn.Identity)
    assert not start(capability=100)
    assert not start((8, 1024))
    assert not start((24, 4 * 8192))
    monkeypatch.setenv("VLLM_OVERLAY_DECODE_MHC", "0")
    assert not start()


def test_wrong_kernels_are_not_used(start, monkeypatch, log):
    right = launch.run
    monkeypatch.setattr(
        launch, "run", lambda inputs, own: right(inputs, own._replace(iterations=1))
    )
    assert not start()
    assert "they differ from vLLM's reference" in log.text


def test_a_rank_that_fails_keeps_all_on_stock(start, monkeypatch):
    beside_a_rank(monkeypatch, dict.fromkeys)
    assert not start()
