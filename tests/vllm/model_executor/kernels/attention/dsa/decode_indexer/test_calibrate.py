# SPDX-License-Identifier: Apache-2.0
"""A first start finds where the fused route wins, and calls then follow that.

With no GPU, the clock and stock's two kernels are faked.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.cards import beside_a_rank, set_clock
from vllm.config import VllmConfig
from vllm.model_executor.kernels.attention.dsa.decode_indexer import (
    fused,
    hooks,
    trial,
    tuning,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import Size
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layer import (
    Crossover,
    LayerInfo,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.start import (
    offer,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.warmup import warm_up
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.overlay import timing, tuner
from vllm.overlay.paths.dsv4_indexer import PATH
from vllm.v1.worker import workspace
from vllm_overlay.suites.dsv4_indexer.step import Step

GLM5 = LayerInfo(2048, heads=32, max_keys=202752)
V4 = LayerInfo(512, 4, max_keys=262144)
V41 = LayerInfo(512, 2, heads=32, max_keys=262144, block_keys=32)


def start(info, layers=2):
    config = VllmConfig()
    context = config.compilation_config.static_forward_context
    context |= {str(n): SimpleNamespace(decode_indexer=info) for n in range(layers)}
    tuner.tune(PATH, offer, config, None)
    (result,) = {each.decode_indexer for each in context.values()}
    return result


@pytest.fixture
def card(gpu, cache, pretend, monkeypatch):
    """On it, the fused route loses below 4096 keys, and for 32 requests below 65536."""
    card = SimpleNamespace(timed=[], overlap=1.0)

    def make(info, size, *_):
        least = 65536 if size.requests == 32 else 4096
        time = 0.5 if size.keys > least else 1.1
        return SimpleNamespace(stock=1.0, fused=time, overlap=lambda: card.overlap)

    def sample(arms):
        card.timed.append(arms)
        return arms

    gpu(9, 0)
    card.rename = lambda name: pretend(name=name)
    card.rename("NVIDIA H20")
    monkeypatch.setattr(fused, "cuda_kernels", lambda *_: "built")
    monkeypatch.setattr(fused, "lacking", set())
    monkeypatch.setattr(trial, "random_cache", lambda *_: None)
    monkeypatch.setattr(trial, "Trial", make)
    set_clock(monkeypatch, sample)
    return card


def route(info, requests=1, least_tokens=0, rows=1):
    size = Size(requests, rows, info.max_keys, info.top_k, info.heads)
    return info.route(size, least_tokens).name


def test_a_first_start_measures_and_the_next_does_not(card, log):
    first = start(GLM5)
    assert [each.keys for each in first.crossovers] == [4096, 4096, 65536]
    assert len(card.timed) == 3 * 7
    assert "calibrated in" in log.text
    assert (start(GLM5), len(card.timed)) == (first, 3 * 7)
    card.rename("NVIDIA H800")
    start(GLM5)
    assert len(card.timed) == 2 * 3 * 7


@pytest.mark.parametrize(
    ("requests", "least_tokens", "expected"),
    [
        (1, 0, "upstream"),
        (1, 4095, "upstream"),
        (1, 4096, "fused"),
        (8, 4096, "fused"),
        (9, 4096, "upstream"),
        (9, 65536, "fused"),
        (200, 65536, "fused"),
    ],
)
def test_a_call_is_fused_only_where_all_that_it_may_serve_wins(
    card, requests, least_tokens, expected
):
    assert route(start(GLM5), requests, least_tokens) == expected


def test_rows_that_were_not_timed_run_stock(card):
    assert route(start(GLM5), least_tokens=65536, rows=2) == "upstream"


def test_v4_flash_is_timed_only_on_cards_with_no_benchmark(card):
    info = start(V4)
    assert (route(info, 1, 16383), route(info, 1, 16384)) == (
        "upstream",
        "fused",
    )
    card.rename("NVIDIA H200")
    card.timed = []
    assert (route(start(V4)), card.timed) == ("fused", [])


def test_v4_flashs_drafts_are_timed_on_an_h200_too(card, monkeypatch):
    card.rename("NVIDIA H200")
    monkeypatch.setattr(VllmConfig, "num_speculative_tokens", 5)
    info = start(V4)
    assert [route(info, 1, n, rows=6) for n in (4096, 16384)] == ["upstream", "fused"]


@pytest.mark.parametrize(
    "variable",
    [
        ("VLLM_OVERLAY_INDEXER_CALIBRATE", "0"),
        ("VLLM_OVERLAY_INDEXER_BACKEND", "fused"),
        ("VLLM_BATCH_INVARIANT", "1"),
    ],
)
def test_settings_that_leave_nothing_to_measure(card, monkeypatch, variable):
    monkeypatch.setenv(*variable)
    assert (start(GLM5), card.timed) == (GLM5, [])


def test_other_keys_than_stocks_turn_the_route_off(card, tmp_path, log):
    card.overlap = 0.9
    assert route(start(V4), least_tokens=1 << 19) == "upstream"
    assert "selects other keys" in log.text
    assert not list(tmp_path.glob("overlay/*"))


@pytest.mark.parametrize("name", ["NVIDIA H20", "NVIDIA H200"])
def test_every_start_checks_the_keys(card, name):
    """The one has a saved result, and the other needs no timing."""
    card.rename(name)
    assert route(start(V4), least_tokens=1 << 19) == "fused"
    card.overlap = 0.9
    assert route(start(V4), least_tokens=1 << 19) == "upstream"


def test_a_disturbed_timing_is_not_saved(card, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "gpu_is_shared", lambda: True)
    assert route(start(GLM5), least_tokens=4096) == "fused"
    assert not list(tmp_path.glob("overlay/*.json"))


def test_a_time_of_zero_is_no_win(card, monkeypatch, tmp_path):
    set_clock(monkeypatch, lambda _: [[1.0], [0.0]])
    assert [each.keys for each in start(GLM5).crossovers] == [None] * 3
    assert not list(tmp_path.glob("overlay/*.json"))


def test_a_route_that_could_not_be_checked_is_not_taken(card, monkeypatch):
    monkeypatch.setattr(trial, "random_cache", None)
    assert route(start(V4), least_tokens=1 << 19) == "upstream"


def test_no_rank_takes_cuda_kernels_that_one_cannot_build(card, monkeypatch):
    for theirs, expected in ((dict.fromkeys, None), (dict, "built")):
        beside_a_rank(monkeypatch, theirs)
        start(GLM5)
        assert fused._kernels_for(GLM5.size(8, 1, 4096)) == expected


def test_a_trial_that_fails_does_not_stop_the_server(card, monkeypatch, log):
    def no_room(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(trial, "random_cache", no_room)
    assert start(GLM5) == GLM5
    assert "its trial failed (OutOfMemoryError: no room)" in log.text


@pytest.mark.parametrize(
    ("speedups", "expected"),
    [
        ([2, 1.0, 1.1, 1.3], 0),
        ([2, 0.9, 1.1, 1.3], 4096),
        ([0.9, 1.1, 1.1, 1.3], 2048),
        ([2, 1.1, 0.9, 1.3], None),
        ([2, 1.1, 1.1, 1.01], None),
    ],
)
def test_the_crossover_is_past_the_last_loss(speedups, expected):
    assert tuning.least_floor([0, 2048, 4096], speedups) == expected


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        (lambda own: own | {(1, 1, 4096 + 64): [0.9]}, [16384, 4096, 65536]),
        (lambda own: own | {(1, 8, GLM5.max_keys): [0.9]}, [4096, None, 65536]),
        (lambda _: {}, [None] * 3),
    ],
)
def test_ranks_take_the_route_only_where_all_do(card, monkeypatch, theirs, expected):
    beside_a_rank(monkeypatch, lambda own: {k: n and theirs(n) for k, n in own.items()})
    assert [each.keys for each in start(GLM5).crossovers] == expected


def test_a_call_follows_its_graphs_floor(gpu, device, monkeypatch):
    step = Step([[700]], device, tokens_per_key=1, heads=32)
    info = replace(GLM5, top_k=512, crossovers=(Crossover(1, 1, 512),))
    step.layer.k_cache.decode_indexer = info
    gpu(9, 0)
    seen = []
    monkeypatch.setattr(hooks, "_note", lambda route: seen.append(route.name))
    monkeypatch.setattr(hooks, "run_fused", lambda *_: None)
    monkeypatch.setattr(sparse_attn_indexer, "kv_cache_as_quant_view", None)
    with pytest.raises(TypeError, match="not callable"):
        step()
    step.metadata[0].context_floor = 512
    step()
    assert seen == ["upstream", "fused"]


def logits_in_torch(queries, cache, weights, lengths, table, *_, max_model_len, **__):
    rows = queries[0].shape[1]
    pages = cache.flatten(1)[table.long()].repeat_interleave(rows, 0)
    keys = pages[..., :8192].view(torch.float8_e4m3fn).float().view(len(pages), -1, 128)
    scales = pages[..., 8192:].view(torch.float32).flatten(1)
    products = keys @ queries[0].flatten(0, 1).float().mT
    scores = (products.relu() @ weights[..., None])[..., 0] * scales
    inside = torch.arange(scores.shape[1]) < lengths.view(-1, 1)
    return scores.where(inside, -torch.inf)[:, :max_model_len]


@pytest.mark.parametrize(("rows", "flattens"), [(2, False), (3, True)])
def test_a_trial_gives_stock_and_the_fused_route_the_same_step(
    monkeypatch, device, rows, flattens
):
    def top_k(logits, _lengths, _rows, out, count, _longest):
        out.copy_(logits.topk(count).indices)

    if device == "cpu":
        monkeypatch.setattr(
            sparse_attn_indexer, "fp8_fp4_paged_mqa_logits", logits_in_torch
        )
        monkeypatch.setattr(sparse_attn_indexer, "get_indexer_topk", lambda _: top_k)
        monkeypatch.setattr(sparse_attn_indexer, "as_fp32_logits", lambda x, _: x)
        top_k.takes_bf16_logits = lambda *_: False
    Step([[1]], device)  # It gives vLLM a workspace.
    monkeypatch.setattr(trial, "POOL_PAGES", 40)
    info = LayerInfo(512, heads=32, max_keys=1100)
    one = trial.Trial(
        info, Size(2, rows, 900, 512, 32), trial.random_cache(device), flattens, 0
    )
    before = hooks.calls.copy()
    assert one.overlap() > 0.995
    assert hooks.calls == before
    monkeypatch.setattr(trial, "run_fused", lambda _, out: out.add_(1))
    assert one.overlap() < 0.7


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("info", "drafts"),
    [(GLM5, 0), (replace(GLM5, heads=64, max_keys=163840), 0), (V4, 5), (V41, 1)],
)
def test_calibration_on_the_card(cache, monkeypatch, log, info, drafts):
    monkeypatch.setattr(VllmConfig, "num_speculative_tokens", drafts)
    torch.cuda.synchronize()  # Loading a kernel needs a context, as a worker has.
    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(torch.device("cuda"))
    crossovers = start(info).crossovers
    print(crossovers)
    assert "saved in" in log.text
    assert "Triton kernels" not in log.text
    assert [(each.rows, each.requests) for each in crossovers] == [
        (rows, requests)
        for rows in range(1, 2 + drafts)
        for requests in tuning.REQUESTS
    ]


def test_the_warm_up_builds_nothing_for_a_layer_that_cannot_be_fused(gpu):
    gpu(9, 0)
    assert warm_up.get_warmup_keys(GLM5, 1, 4096)
    assert not warm_up.get_warmup_keys(replace(GLM5, max_keys=0), 1, 4096)
    assert warm_up.get_warmup_keys(replace(V4, max_keys=0), 1, 4096)
