# SPDX-License-Identifier: Apache-2.0
"""Which graphs vLLM's manager captures and replays, and when the indexer skips."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import v41
from tests.cards import card
from tests.sandbox import run
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.attention.dsa.decode_indexer import route
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layer import (
    Crossover,
    LayerInfo,
)
from vllm.models.deepseek_v4 import attention
from vllm.models.deepseek_v41 import attention as attention_v41
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerMetadata
from vllm.v1.worker.gpu import context_buckets, cudagraph_utils
from vllm_overlay.harness import models
from vllm_overlay.suites.context_buckets.graphs import (
    engine_config,
    graph_manager,
    replayed,
)

BUCKETS = "VLLM_OVERLAY_CONTEXT_BUCKETS"
FULL, PIECEWISE = CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE
LONGEST = 300000


@pytest.fixture(scope="module")
def config():
    # vLLM turns this on in the environment for DeepSeek-V4.
    with mock.patch.dict(os.environ):
        config = engine_config(max_model_len=LONGEST, max_num_seqs=256)
    layer = SimpleNamespace(decode_indexer=LayerInfo(512, 4, True))
    config.compilation_config.static_forward_context["indexer"] = layer
    return config


def manager_for(config, backend="fused", buckets="auto", **options):
    variables = {"VLLM_OVERLAY_INDEXER_BACKEND": backend, BUCKETS: buckets}
    with mock.patch.dict(os.environ, variables):
        return graph_manager(config, **options)


def bounds(manager, requests=1):
    full = manager._capture_descs[FULL]
    return [each.context_bound for each in full if each.num_reqs == requests]


@pytest.mark.parametrize(
    ("backend", "buckets", "expected"),
    [
        ("fused", "auto", [2048]),
        ("upstream", "auto", [2048]),
        ("tiled", "auto", [2048, 4096, 16384, 65536, 131072]),
        ("tiled", " 8192, 1000,2000 8192,999999,", [2000, 8192]),
        ("fused", "8192", []),
        ("tiled", "OFF", []),
    ],
)
def test_only_bounds_that_change_the_work_are_captured(
    config, backend, buckets, expected
):
    assert bounds(manager_for(config, backend, buckets)) == [None, *expected]


def test_vllms_own_graphs_come_first_and_are_unchanged(config):
    stock = manager_for(config, buckets="off")._capture_descs
    ours = manager_for(config, "tiled")._capture_descs
    assert ours[PIECEWISE] == stock[PIECEWISE]
    assert ours[FULL][: len(stock[FULL])] == stock[FULL]
    assert {replace(each, context_bound=None) for each in ours[FULL]} == {*stock[FULL]}


def test_large_batches_get_no_short_twin(config):
    limit = context_buckets.MAX_SHORT_REQUESTS
    manager = manager_for(config, requests=(limit, limit + 1))
    assert limit >= 16
    assert (bounds(manager, limit), bounds(manager, limit + 1)) == (
        [None, 2048],
        [None],
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (0, {2048: 0, None: 2048}),
        (512, {2048: 0, None: 2048}),
        (4096, {2048: 0, 16384: 2048, None: 16384}),
        (None, {2048: 0, None: 2048}),
    ],
)
def test_a_crossover_splits_the_graphs_of_small_batches(
    config, monkeypatch, pretend, keys, expected
):
    layer = config.compilation_config.static_forward_context["indexer"]
    info = replace(layer.decode_indexer, crossovers=(Crossover(1, 1, keys),))
    monkeypatch.setattr(layer, "decode_indexer", info)
    monkeypatch.setattr(route, "has_deep_gemm", lambda: True)
    pretend(90)
    manager = manager_for(config, "auto", requests=(1, 64))
    floors = {1: {}, 64: {}}
    for each in manager._capture_descs[FULL]:
        floors[each.num_reqs][each.context_bound] = manager.context_buckets.floor(each)
    assert floors == {1: expected, 64: {None: 0}}


def test_a_model_that_is_always_short_skips_too(config, monkeypatch):
    monkeypatch.setattr(config.model_config, "max_model_len", 1500)
    assert replayed(manager_for(config), [1500]).context_bound == 1500


def test_other_models_capture_what_they_did(tmp_path):
    models.write_config(tmp_path, models.SMALL | {"quantization_config": None})
    assert bounds(manager_for(engine_config(tmp_path), "tiled", "512")) == [None]


def test_graphs_that_also_take_prefills_get_no_twins(config, log):
    manager = manager_for(config, mode=FULL)
    assert not any(each.context_bound for each in manager._capture_descs[FULL])
    assert "Context buckets: none, because decode batches have no graphs" in log.text


def test_data_parallel_ranks_replay_the_same_graph(config, monkeypatch, log):
    monkeypatch.setattr(config.parallel_config, "data_parallel_size", 2)
    manager = manager_for(config)
    assert replayed(manager, [100]) == replayed(manager, [100000])
    assert bounds(manager) == [None]
    assert "Context buckets: none, because data-parallel ranks" in log.text


def test_each_bound_is_warmed_up_when_vllm_warms_one_graph_of_a_kind(
    config, monkeypatch
):
    warmup = pytest.importorskip("vllm.v1.worker.gpu.cudagraph_warmup")
    monkeypatch.setenv("VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME", "1")
    full = manager_for(config, "tiled")._capture_descs[FULL]
    warmed = warmup.descs_to_warm(full, config.compilation_config, 256)
    assert len(warmed) < len(full)
    for graph in full:
        same = (each for each in warmed if each.context_bound == graph.context_bound)
        assert max(each.num_tokens for each in same) >= graph.num_tokens


@pytest.mark.parametrize("rows", [1, 6])
def test_the_smallest_graph_that_covers_the_batch_is_replayed(config, rows):
    manager = manager_for(config, "tiled", rows=rows)
    edges = [2048, 4096, 16384, 65536, 131072, LONGEST]
    near_edges = st.sampled_from(edges).flatmap(
        lambda edge: st.integers(edge - 2, min(edge + 2, LONGEST))
    )

    @given(st.lists(near_edges | st.integers(1, 3000), min_size=1, max_size=16))
    def check(lengths):
        chosen = replayed(manager, lengths, rows)
        assert chosen in manager._capture_descs[FULL]
        expected = min(edge for edge in edges if edge >= max(lengths))
        assert (chosen.context_bound or LONGEST) == expected

    check()


def metadata(max_seq_len):
    return DeepseekV32IndexerMetadata(None, max_seq_len, None, 2, 2, 0, 0)


def test_only_a_twins_capture_is_told_its_bound(config, monkeypatch):
    manager, seen = manager_for(config), {}

    def capture(self, create_forward_fn, _):
        for descriptor in (*self._capture_descs[PIECEWISE], *self._capture_descs[FULL]):
            seen[descriptor] = metadata(8)
            prepare.return_value = ({"indexer": seen[descriptor], "other": ()}, {})
            create_forward_fn(descriptor)

    prepare = mock.Mock()
    monkeypatch.setattr(cudagraph_utils, "prepare_inputs_to_capture", prepare)
    monkeypatch.setattr(cudagraph_utils.CudaGraphManager, "capture", capture)
    manager.use_breakable_cg, manager.breakable_cg_runner = True, mock.Mock()
    state = mock.Mock(prepare_dummy_inputs=lambda *_: {})
    manager.capture(None, state, mock.MagicMock(), None, None, [], None)
    assert {each.context_bound for each in seen.values()} == {None, 2048}
    assert all(key.context_bound == each.context_bound for key, each in seen.items())
    for key, each in seen.items():
        has_twin = key.cg_mode == FULL and key.context_bound is None
        assert each.context_floor == (2048 if has_twin else 0)


@pytest.mark.parametrize(
    ("max_seq_len", "bound", "skips"),
    [
        (LONGEST, 2048, True),
        (LONGEST, 4096, False),
        (LONGEST, None, False),
        (8, None, False),
    ],
    ids=["short bucket", "longer bucket", "last bucket", "piecewise"],
)
def test_under_capture_the_indexer_skips_only_in_the_short_bucket(
    device, monkeypatch, max_seq_len, bound, skips
):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    indexer = mock.MagicMock(compress_ratio=4, topk_tokens=512, aux_stream=None)
    indexer.topk_indices_buffer = torch.full((2, 512), -2, dtype=torch.int32).to(device)
    indexer._q_rope_quant.return_value = ("queries", "weights")
    marked = replace(metadata(max_seq_len), context_bound=bound)
    positions = torch.tensor([2047, 8], device=device)
    with set_forward_context({indexer.k_cache.prefix: marked}, VllmConfig()):
        queries, *_ = attention.DeepseekV4Indexer.forward(
            indexer, None, None, None, None, positions, None
        )
    assert indexer.compressor.call_count == 1
    assert queries == (None if skips else "queries")
    selected = indexer.topk_indices_buffer.ge(0).sum(1).tolist()
    assert selected == ([512, 2] if skips else [0, 0])


@pytest.mark.parametrize(
    ("ratio", "bound", "keys"),
    [(1, 512, [512, 9]), (2, 512, [256, 4]), (1, 1024, None), (2, None, None)],
)
def test_v41s_indexers_skip_by_their_own_ratio(device, monkeypatch, ratio, bound, keys):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    indexer = mock.MagicMock(compress_ratio=ratio, topk_tokens=512)
    indexer.topk_indices_buffer = torch.full((2, 512), -2, dtype=torch.int32).to(device)
    marked = replace(metadata(8), context_bound=bound)
    positions = torch.tensor([511, 8], device=device)
    with set_forward_context({indexer.k_cache.prefix: marked}, VllmConfig()):
        attention_v41.DeepseekV4Indexer.forward(
            indexer, None, None, None, positions, None
        )
    assert indexer._produce_k.call_count == 1
    assert indexer.forward_q.called == (keys is None)
    assert indexer.topk_indices_buffer.ge(0).sum(1).tolist() == (keys or [0, 0])


def test_v41_gets_twins_only_on_hopper(tmp_path):
    v41.write_config(tmp_path)
    with mock.patch.dict(os.environ):
        config = engine_config(tmp_path, max_model_len=8192, language_model_only=True)
    for capability, expected in ((90, [None, 512]), (80, [None]), (100, [None])):
        with card(capability):
            assert bounds(manager_for(config)) == expected


@pytest.mark.parametrize(
    ("name", "text", "fix"),
    [
        (BUCKETS, "2048,4k", "such as 2048,16384"),
        (BUCKETS, "0", "above 0"),
        (BUCKETS, ",", "Use auto, off"),
        ("VLLM_OVERLAY_INDEXER_WORKSPACE_MB", "-1", "whole number of MiB"),
        ("VLLM_OVERLAY_INDEXER_BACKEND", "cublas", "auto, fused, tiled, upstream"),
    ],
)
def test_a_bad_setting_is_refused_at_import(name, text, fix):
    env = os.environ | {name: text}
    error = run(sys.executable, "-Pc", "import vllm.envs", env=env, check=False).stderr
    assert f"{name} is {text!r}" in error
    assert fix in error


@pytest.mark.parametrize("part", ["wq_b", "indexer_op"])
def test_no_twin_skips_a_hook_on_the_indexer(config, part):
    module = torch.nn.Identity()
    layers = {"attention": SimpleNamespace(indexer=SimpleNamespace(**{part: module}))}
    with mock.patch.dict(config.compilation_config.static_forward_context, layers):
        assert bounds(manager_for(config)) == [None, 2048]
        module.register_forward_hook(print)
        assert bounds(manager_for(config)) == [None]
