# SPDX-License-Identifier: Apache-2.0
"""Decode attention through vLLM's backend. With no GPU, g++ compiles its source."""

from dataclasses import replace

import pytest
import torch

from tests.marks import is_offered

if not is_offered("decode-attention"):
    pytest.skip("this vLLM has no decode-attention", allow_module_level=True)

from tests.cards import beside_a_rank
from tests.vllm.model_executor.kernels.attention.decode.slots import poison_unused_slots
from vllm.config import VllmConfig
from vllm.model_executor.kernels.attention.decode import launch, tuning
from vllm.model_executor.kernels.attention.decode.single import Single
from vllm.model_executor.kernels.attention.decode.tiled import Tiled
from vllm.model_executor.kernels.attention.decode.trial import Trial
from vllm.model_executor.kernels.jit import nvrtc
from vllm.overlay import tuner
from vllm.overlay.paths.decode_attention import PATH
from vllm_overlay.harness.cpu_cuda import h200
from vllm_overlay.suites.decode_attention.inputs import (
    TOLERANCE,
    Heads,
    attention_layer,
)

BF16, FP16 = torch.bfloat16, torch.float16
PLAIN = Heads(8, 2, 128)


@pytest.mark.parametrize(
    ("heads", "dtype", "sms", "lengths", "page_size"),
    [
        (PLAIN, BF16, 32, (1,), 16),
        (PLAIN, BF16, 32, (2500, 16, 17, 300), 16),
        (Heads(8, 1, 256), BF16, 48, (1100,), 48),
        (Heads(6, 1, 64), FP16, 32, (5, 33, 1, 700, 64, 2, 90, 31), 32),
        (Heads(16, 2, 64, 128, True), BF16, 32, (1000, 128, 129, 3), 16),
        (PLAIN, BF16, 32, (900, *range(1, 16)), 16),
        (Heads(16, 2, 64, 128, True), BF16, 16, (1, 300, 129, 17, 40, 2, 77, 8, 9), 16),
    ],
)
def test_it_is_fp32s_attention_but_for_rounding(
    device, heads, dtype, sms, lengths, page_size
):
    with attention_layer(heads, dtype, device, sms, crowds=True) as layer:
        trial = Trial.make(layer, dtype, device, lengths, None, page_size)
        poison_unused_slots(trial)
        before, output = PATH.calls["attend"], trial.run()
        assert PATH.calls["attend"] == before + 1
        assert trial.error(output) < TOLERANCE
        assert torch.equal(output, trial.run())
        trial.batch.block_table.copy_(trial.batch.block_table.roll(1))
        assert len(trial.cache) == 1 or not trial.error(output) < TOLERANCE


def test_a_graphs_padding_reads_and_writes_nothing(device):
    with attention_layer(PLAIN, BF16, device, 32) as layer:
        trial = Trial.make(layer, BF16, device, (40, 200, 9, 9))
        expected, batch = trial.run(), trial.batch
        batch.query_start_loc.clamp_(max=2)
        batch.seq_lens[2:], batch.slot_mapping[2:] = 0, -1
        batch.block_table[2:] = 1 << 30
        trial.value[2:], cache = 7, trial.cache.clone()
        output = trial.run()
    torch.testing.assert_close(output[:2], expected[:2], atol=0.02, rtol=0.02)
    assert not output[2:].any()
    assert torch.equal(trial.cache, cache)


def test_a_graph_that_replays_on_a_short_prefill_is_causal(device):
    with attention_layer(PLAIN, BF16, device, 32) as layer:
        trial = Trial.make(layer, BF16, device, (33, 48, 48))
        batch = trial.batch
        # The last two tokens are one request's, at its positions 46 and 47.
        batch.block_table[1], batch.seq_lens[1] = batch.block_table[2], 47
        batch.slot_mapping[1] = batch.slot_mapping[2] - 1
        merged = replace(
            batch,
            query_start_loc=batch.query_start_loc[[0, 1, 3]],
            seq_lens=batch.seq_lens[[0, 2]],
        )
        assert trial.error(replace(trial, batch=merged).run()) < TOLERANCE


@pytest.mark.parametrize(
    "change",
    [
        {"max_query_len": 2},
        {"num_actual_tokens": 5},
        {"causal": False},
        {"rswa_prefix_lens": torch.zeros(2)},
        {"seq_lens": torch.ones(2, dtype=torch.int64)},
        {"cache": lambda cache: cache[:, :, :8]},
        {"cache": lambda cache: cache.view(FP16)},
        {"query": lambda query: query.transpose(0, 1).contiguous().transpose(0, 1)},
    ],
)
def test_other_calls_are_left_to_stock(device, change):
    with attention_layer(PLAIN, BF16, device, 32) as layer:
        trial, change = Trial.make(layer, BF16, device, (20, 20)), dict(change)
        query = change.pop("query", lambda same: same)(trial.query)
        cache = change.pop("cache", lambda same: same)(trial.cache)
        call = (
            trial.module,
            query,
            cache,
            replace(trial.batch, **change),
            trial.query.clone(),
        )
        assert not layer.decode_attention.attend(layer, *call)


def start(layer, device):
    (kernels,) = layer.decode_attention.most_requests
    offered = [tuning.Attentions(kernels, [layer], device)]
    tuner.tune(PATH, lambda *_: offered, VllmConfig(), None)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(1, None), (1.02, "further from FP32"), (None, "its trial failed")],
)
def test_a_start_checks_the_kernels(device, monkeypatch, log, fault, reason):
    right = Trial.run

    def run(trial):
        if trial.layer.decode_attention:
            return right(trial) * fault
        return trial.expected().to(BF16)  # Stock needs a GPU.

    with attention_layer(PLAIN, BF16, device, 32) as layer:
        (kernels,), before = layer.decode_attention.most_requests, +PATH.calls
        monkeypatch.setattr(Trial, "run", run)
        start(layer, device)
    assert layer.decode_attention == (None if reason else launch.Chosen({kernels: 4}))
    assert (reason or "up to 4 requests") in log.text
    assert +PATH.calls == before


def test_a_rank_that_fails_keeps_all_on_stock(device, monkeypatch):
    beside_a_rank(monkeypatch, dict.fromkeys)
    monkeypatch.setattr(tuner, "check", lambda _: None)
    with attention_layer(PLAIN, BF16, device, 32) as layer:
        start(layer, device)
    assert layer.decode_attention is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits_soft_cap", 30),
        ("alibi_slopes", torch.ones(8)),
        ("sinks", torch.ones(8)),
    ],
)
def test_a_setting_that_changes_after_the_start_is_left_to_stock(device, name, value):
    with attention_layer(PLAIN, BF16, device, 32) as layer:
        trial = Trial.make(layer, BF16, device, (20,))
        call = (
            layer,
            trial.module,
            trial.query,
            trial.cache,
            trial.batch,
            trial.query.clone(),
        )
        assert layer.decode_attention.attend(*call)
        setattr(layer, name, value)
        assert not layer.decode_attention.attend(*call)


@pytest.mark.parametrize("size", launch.SIZES)
def test_it_compiles_for_hopper(size):
    heads = launch.Heads(BF16, 8, 1, size, torch.float32)
    for own in (Single(heads, 132), Tiled(replace(heads, is_fp8=size == 64), 132, 4)):
        binary = nvrtc.Program(own.source(), own.directories(), h200()).binary
        assert b"decode_attention" in binary
        assert own.shared_bytes <= h200().shared_bytes


@pytest.mark.gpu
def test_a_graph_replays_on_other_lengths():
    with attention_layer(Heads(32, 4, 128), BF16, "cuda") as layer:
        trial = Trial.make(layer, BF16, "cuda", (70000, 5000, 5000, 16))
        batch, graph = trial.batch, torch.cuda.CUDAGraph()
        trial.run()
        with torch.cuda.graph(graph):
            output = trial.run()
    for lengths in ((70000, 1, 4097, 2), (3, 5000, 4999, 16)):
        batch.seq_lens.copy_(torch.tensor(lengths))
        last = batch.seq_lens[:, None].long() - 1
        slots = batch.block_table.gather(1, last // 16) * 16 + last % 16
        batch.slot_mapping.copy_(slots[:, 0])
        graph.replay()
        assert trial.error(output) < TOLERANCE
