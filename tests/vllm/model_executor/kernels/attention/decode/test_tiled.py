# SPDX-License-Identifier: Apache-2.0
"""Attention for drafts, FP8 caches and large groups, through vLLM's backend."""

from dataclasses import replace

import pytest
import torch

from tests.marks import full, is_offered

if not is_offered("decode-attention"):
    pytest.skip("this vLLM has no decode-attention", allow_module_level=True)

from tests.vllm.model_executor.kernels.attention.decode.slots import poison_unused_slots
from vllm.model_executor.kernels.attention.decode import launch, tuning
from vllm.model_executor.kernels.attention.decode.trial import Trial
from vllm.overlay.device import current_device
from vllm.overlay.paths.decode_attention import PATH
from vllm_overlay.suites.decode_attention.inputs import (
    TOLERANCE,
    Heads,
    attention_layer,
)

BF16, FP16 = torch.bfloat16, torch.float16
PLAIN, FP8 = Heads(16, 2, 128), Heads(16, 2, 64, None, True, True)
WIDE = Heads(8, 2, 128, is_fp8=True, has_wide_queries=True)


@pytest.mark.parametrize(
    ("heads", "dtype", "most", "lengths", "queries", "causal"),
    [
        (PLAIN, BF16, 4, (4,), (4,), True),
        # A block goes round its stages several times.
        (PLAIN, BF16, 4, (2100, 65, 130), (4, 4, 1), True),
        (FP8, BF16, 4, (1700, 18), (4, 4), True),
        (FP8._replace(window=128), BF16, 4, (1000, 129, 131), (4, 4, 3), True),
        (WIDE, BF16, 4, (700, 18), (4, 3), True),
        full(Heads(4, 1, 256, 99, False, True, True), FP16, 1, (300, 3), (1, 1), True),
        (Heads(16, 1, 64, 40), FP16, 16, (300, 16), (16, 16), False),
        (Heads(6, 1, 256), BF16, 1, (700, 1, 17), (1, 1, 1), True),
        full(Heads(8, 1, 128), BF16, 16, (900, 77), (16, 16), False),
        full(Heads(5, 1, 128, None, False, True), FP16, 8, (1500, 9), (8, 7), True),
        full(Heads(8, 1, 256, None, False, True), BF16, 1, (1100, 3), (1, 1), True),
        full(Heads(8, 1, 256, 33, True), BF16, 8, (500, 40), (8, 8), True),
    ],
)
def test_it_is_fp32s_attention_but_for_rounding(
    device, heads, dtype, most, lengths, queries, causal
):
    sms = 3 if most == 1 else 12  # Too few for the kernels for single queries.
    with attention_layer(heads, dtype, device, sms, most) as layer:
        (kernels,) = layer.decode_attention.most_requests
        if kernels.shared_bytes > kernels.room:
            pytest.skip("this GPU has too little shared memory")
        if heads.is_fp8 and device == "cuda" and not current_device().has_fp8:
            pytest.skip("this GPU cannot convert FP8")
        trial = Trial.make(layer, dtype, device, lengths, queries, 16 if causal else 48)
        trial.batch.causal = causal
        poison_unused_slots(trial)
        before, output = PATH.calls["tiled"], trial.run()
        assert PATH.calls["tiled"] == before + 1
        assert trial.error(output) < TOLERANCE
        assert torch.equal(output, trial.run())
    if max(queries) > 1:
        trial.batch.causal = not causal
        assert not trial.error(output) < TOLERANCE


def test_a_wide_query_beyond_fp16s_range_picks_the_same_key(device):
    with attention_layer(WIDE, BF16, device, 12, 4) as layer:
        trial = Trial.make(layer, BF16, device, (16,), (4,))
        trial.query[:2, :, 77] = torch.tensor([[1e6], [-1e6]])
        assert trial.error(trial.run()) < TOLERANCE


def test_the_reference_is_torchs_attention():
    with attention_layer(PLAIN, BF16, "cpu", 12, 4) as layer:
        trial = Trial.make(layer, BF16, "cpu", (16,), (4,))
        trial.run()
    keys, values = trial.cache[0].float().chunk(2, 2)
    mask = torch.ones(4, 16, dtype=torch.bool).tril(12)
    expected = torch.nn.functional.scaled_dot_product_attention(
        trial.query.float().transpose(0, 1), keys, values, mask, enable_gqa=True
    )
    torch.testing.assert_close(trial.expected(), expected.transpose(0, 1))


@pytest.mark.parametrize("queries", [(10, 1, 1), (1, 5, 6), (1, 1, 1)])
def test_a_graph_replays_on_any_split_of_its_tokens(device, queries):
    with attention_layer(PLAIN, BF16, device, 2, 4) as layer:
        trial = Trial.make(layer, BF16, device, (70, 200, 9), queries)
        trial.batch.max_query_len = 4
        assert trial.error(trial.run()) < TOLERANCE


@pytest.mark.parametrize("has_queries", [False, True])
def test_a_graphs_padding_reads_and_writes_nothing(device, has_queries):
    with attention_layer(PLAIN, BF16, device, 12, 4) as layer:
        trial = Trial.make(layer, BF16, device, (40, 200, 9, 9), [4] * 4)
        expected, batch = trial.run(), trial.batch
        batch.query_start_loc.clamp_(max=16 if has_queries else 8)
        batch.seq_lens[2:], batch.slot_mapping[8:] = 0, -1
        batch.block_table[2:] = 1 << 30
        trial.value[8:], cache = 7, trial.cache.clone()
        output = trial.run()
        torch.testing.assert_close(output[:8], expected[:8], atol=0.02, rtol=0.02)
        assert not output[8:].any()
        assert torch.equal(trial.cache, cache)
        # Of a request that is shorter than its queries, the first see no key.
        batch.seq_lens[1] = 2
        assert not trial.run()[4:6].any()


def test_an_fp8_cache_is_written_as_torch_rounds_and_read_by_each_heads_scale(device):
    with attention_layer(FP8, BF16, device, 12, 4) as layer:
        trial = Trial.make(layer, BF16, device, (16,), (4,))
        module = trial.module
        for name in ("_q_scale", "_k_scale", "_v_scale"):
            vars(module)[name] = vars(module)[name] * torch.tensor(
                [1, 0.4], device=device
            )
        trial.value[0, 0, :6] = torch.tensor([1e4, -1e4, 1e-4, -3e-4, 0, 22.4])
        assert trial.error(trial.run()) < TOLERANCE
        call = (
            module,
            trial.query,
            trial.cache,
            trial.batch,
            torch.empty_like(trial.query, dtype=BF16),
        )
        scales = torch.stack([module._k_scale, module._v_scale], 1)[..., None]
        module._k_scale = module._k_scale.double()
        assert not layer.decode_attention.attend(layer, *call)
    new = torch.stack([trial.key, trial.value], 2).float() / scales
    expected = new.clamp(-448, 448).to(launch.FP8).view(torch.uint8).flatten(2)
    assert torch.equal(trial.cache[0, :, 12:].transpose(0, 1), expected)


@pytest.mark.parametrize(
    "change",
    [
        {"max_query_len": 5},
        {"max_query_len": 1},
        {"num_actual_tokens": 130},
        {"causal": torch.ones(2, dtype=torch.bool)},
    ],
)
def test_other_calls_are_left_to_stock(device, change):
    with attention_layer(PLAIN, BF16, device, 12, 4) as layer:
        trial = Trial.make(layer, BF16, device, (20, 20), (4, 4))
        call = trial.module, trial.query, trial.cache, replace(trial.batch, **change)
        assert not layer.decode_attention.attend(layer, *call, trial.query.clone())


@pytest.mark.parametrize(
    ("short", "long", "most"),
    [
        ((2, 2, 2, 2, 2), (1, 1, 1, 1, 0.98), 16),
        ((2, 1.5, 0.9, 2, 2), (2, 2, 2, 2, 2), 2),
        ((1, 2, 2, 2, 2), (2, 2, 2, 2, 2), None),
        ((2, 2, 2, 2, 2), (1.2, 1, 1, 0.9, 1), 4),
        ((9, 9, 9, 9, 9), (0.7, 1, 1, 1, 1), None),
    ],
)
def test_it_serves_up_to_the_first_batch_that_falls_short(short, long, most):
    with attention_layer(PLAIN, BF16, "cpu", 132, 4) as layer:
        (kernels,) = layer.decode_attention.most_requests
    tunable = tuning.Attentions(kernels, [layer], "cpu")
    speedups = ([each] for pair in zip(short, long, strict=True) for each in pair)
    tunable.attach(tunable.kind, dict(zip(tunable.sizes, speedups, strict=True)))
    assert layer.decode_attention == (most and launch.Chosen({kernels: most}))


@pytest.mark.parametrize(
    ("longest", "alone", "of_16"),
    [(256, 1024, 1024), (5120, 5120, 4096), (1 << 17, 65536, 4096)],
)
def test_it_is_timed_on_contexts_as_long_as_the_engines(longest, alone, of_16):
    with attention_layer(PLAIN, BF16, "cpu", 132, 4) as layer:
        (kernels,) = layer.decode_attention.most_requests
    keys = dict(tuning.Attentions(kernels, [layer], "cpu", longest).sizes)
    assert (keys[1], keys[16]) == (alone, of_16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "heads", [Heads(32, 4, 128), Heads(64, 8, 64, 128, True, True)]
)
@pytest.mark.parametrize("queries", [4, 16])
def test_it_passes_a_start_beside_flash_attention(heads, queries):
    with attention_layer(heads, BF16, "cuda", queries=queries) as layer:
        (kernels,) = layer.decode_attention.most_requests
    tunable = tuning.Attentions(kernels, [layer], "cuda")
    assert not [reason for fails, reason in tunable.checks() if fails]
    before = PATH.calls["tiled"]
    stock, ours = tunable.arms((2, 4096))
    for call in (*stock, *ours):
        call()
    assert PATH.calls["tiled"] == before + len(ours)


def test_two_stages_serve_where_shared_memory_is_short(device):
    with attention_layer(Heads(8, 1, 128), BF16, device, 2, 4) as layer:
        (roomy,) = layer.decode_attention.most_requests
        kernels = replace(roomy, room=99 << 10)
        assert roomy.shared_bytes > kernels.room > kernels.shared_bytes
        trial = Trial.make(layer, BF16, device, (700, 9), (4, 4))
        before = PATH.calls["tiled"]
        assert trial.error(tuning.run_with(kernels, trial)) < TOLERANCE
        assert PATH.calls["tiled"] == before + 1
