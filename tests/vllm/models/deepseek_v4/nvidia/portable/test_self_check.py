# SPDX-License-Identifier: Apache-2.0
"""A start's check. With no GPU, vLLM's reference stands in for its Ampere kernel."""

import pytest
import torch

from tests.integration.absent_card import emulation
from tests.marks import full
from vllm.config import VllmConfig
from vllm.model_executor.kernels.dsv4_portable import offer
from vllm.models.deepseek_v4.nvidia.portable import attention, self_check
from vllm.models.deepseek_v4.nvidia.portable.widened import WidenedAttention
from vllm.overlay import tuner
from vllm.overlay.paths.dsv4_portable import PATH
from vllm_overlay.suites.dsv4_portable import check


@pytest.fixture
def start(device, monkeypatch, pretend):
    if device == "cpu":
        pretend(80)
        monkeypatch.setattr(attention, "sparse_mla", emulation.reference_attention())

    def run(ratio, top_k=512):
        kind = WidenedAttention(8, 128, ratio, top_k * (ratio == 4))
        kernels = self_check.Kernels(kind, torch.empty(0, device=device).device)
        tuner.tune(PATH, lambda *_: [kernels], VllmConfig(), None)

    PATH.decisions.clear()
    yield run
    PATH.decisions.clear()


@pytest.mark.parametrize(
    ("ratio", "top_k"), [(4, 512), full(4, 2048), full(1, 0), full(128, 0)]
)
def test_right_kernels_pass_and_leave_the_seed_alone(start, ratio, top_k):
    before = torch.get_rng_state()
    start(ratio, top_k)
    assert torch.equal(torch.get_rng_state(), before) and not PATH.decisions


@pytest.mark.parametrize(
    ("kernel", "ratio", "part"),
    [
        ("attention_trial.attention.sparse_mla", 1, "the sparse attention is nan"),
        full("widened.WidenedAttention.__call__", 1, "the attention of a long prefill"),
        full("compressor.launch_for", 128, "the compressor is 1.00"),
        full("self_check.select", 4, "the paged indexer's choice is 1.00"),
    ],
)
def test_a_kernel_that_does_nothing_stops_the_start(
    start, monkeypatch, log, kernel, ratio, part
):
    def idle(*_, **__):
        return idle

    monkeypatch.setattr(f"vllm.models.deepseek_v4.nvidia.portable.{kernel}", idle)
    with pytest.raises(RuntimeError, match="failed their check"):
        start(ratio)
    assert f"the start stops, because {part}" in log.text


@pytest.mark.full
def test_the_command_checks_as_a_start_does(start, device, monkeypatch):
    monkeypatch.setattr(self_check, "select", lambda *_: None)
    with_indexer, without = check.as_at_a_start(device)
    assert not with_indexer.passed and with_indexer.overlay.count("choice is 1.00") == 3
    assert without.passed


def test_other_models_have_nothing_to_check():
    PATH.decisions.clear()
    assert offer(None, None, None) == []
