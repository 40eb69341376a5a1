# SPDX-License-Identifier: Apache-2.0
"""Which steps get which prefill graph. `tests/integration/prefill_graphs/` replays."""

import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, strategies

from tests.marks import is_offered
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture
from vllm.config import CompilationConfig, CUDAGraphMode, VllmConfig
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

if not is_offered("prefill-graphs"):
    pytest.skip("this vLLM has no prefill-graphs", allow_module_level=True)

from vllm.overlay.paths.prefill_graphs import user_set_capture_sizes
from vllm.v1.worker.gpu.prefill_graphs import eligibility, sizes
from vllm.v1.worker.gpu.prefill_graphs.packing import CHUNK, Room, pack
from vllm.v1.worker.gpu.prefill_graphs.replay import PrefillGraphs
from vllm.v1.worker.gpu.prefill_graphs.skipped import SkippedCode

ROOM = Room(512, 8, 3)
GIB = 1 << 30
decodes = strategies.tuples(strategies.integers(1, 3), strategies.just(True))
prefills = strategies.tuples(strategies.integers(1, 125), strategies.just(False))


@given(
    strategies.lists(decodes, max_size=3),
    strategies.lists(prefills, max_size=ROOM.prefills),
    strategies.randoms(use_true_random=False),
)
def test_each_sequence_gets_its_own_tokens_chunks_and_checkpoint(some, others, random):
    requests = random.sample(some + others, len(some + others))
    padding = [(0, False)] * (ROOM.requests - len(requests))
    lengths, is_decode = map(np.array, zip(*requests + padding, strict=True))
    starts, has_state = np.append(0, lengths.cumsum()), lengths % 2 == 1
    checkpoints = {n: (CHUNK, 50 + n) for n in np.flatnonzero(lengths > CHUNK)}
    # What the last step left must not matter.
    to = {
        name: np.full(shape, 9, kind) for name, (kind, shape) in ROOM.fields().items()
    }
    pack(to, starts, is_decode, has_state, checkpoints)

    seen, slots = [], zip(to["requests"], to["is_spare"][:, 0], strict=True)
    for part in ("decode", "prefill"):
        tokens, bounds = to[f"{part}_tokens"], to[f"{part}_starts"]
        assert set(np.delete(tokens, slice(*bounds[[0, -1]]))) <= {ROOM.tokens - 1}
        for number, span in enumerate(itertools.pairwise(bounds)):
            (request, is_spare), own = next(slots), tokens[slice(*span)].tolist()
            assert own == ([] if is_spare else list(range(*starts[request:][:2])))
            if own:
                seen.append(request)
                assert is_decode[request] == (part == "decode")
            if part == "prefill":
                assert to["has_state"][number] == (bool(own) and has_state[request])
                wanted = checkpoints.get(request) if own else None
                check_chunks(to, number, len(own), wanted or (0, 0))
    assert sorted(seen) == list(range(len(requests)))
    assert to["prefill_starts"][-1] == ROOM.tokens
    assert (to["chunks"][to["chunk_starts"][-1] :, 1] * CHUNK >= ROOM.tokens).all()
    kept = to["rows_by_chunk"][to["rows_by_chunk"] >= 0]
    assert kept.tolist() == list(range(len(checkpoints)))


def check_chunks(to, prefill, tokens, checkpoint):
    first, end = to["chunk_starts"][prefill:][:2]
    numbers = range(-(-tokens // CHUNK))
    assert to["chunks"][first:end].tolist() == [[prefill, n] for n in numbers]
    offset, block = to["checkpoint_offsets"][prefill], to["checkpoint_blocks"][prefill]
    assert (offset, block) == checkpoint
    assert not offset or to["rows_by_chunk"][first] == to["checkpoint_rows"][prefill]


def choose(lengths, is_linear=False, media=(), has_graphs=True, hooked=False):
    """The tokens of the graph that a batch gets, or None. A 1 is a decode."""
    full = [BatchExecutionDescriptor(CUDAGraphMode.FULL, n, 4) for n in (64, 256, 512)]
    model, manager = torch.nn.Linear(1, 1), SimpleNamespace(graphs=dict.fromkeys(full))
    graphs = PrefillGraphs(manager, full, [], is_linear, SkippedCode(model, []))
    if hooked:
        model.register_forward_pre_hook(lambda *_: None)
    runner = SimpleNamespace(
        decode_query_len=1,
        cudagraph_manager=SimpleNamespace(_graphs_captured=has_graphs),
        encoder_cache=SimpleNamespace(mm_features={n: ["image"] for n in media}),
    )
    batch = SimpleNamespace(
        req_ids=range(len(lengths)),
        num_tokens=sum(lengths),
        num_scheduled_tokens=np.array(lengths),
        is_prefilling_np=np.array(lengths) > 1,
    )
    stock = BatchExecutionDescriptor(CUDAGraphMode.NONE, sum(lengths), len(lengths))
    chosen = graphs.select(runner, stock, batch, None)
    return None if chosen is stock else chosen.num_tokens


@pytest.mark.parametrize(
    ("lengths", "options", "expected"),
    [
        ([1, 63], {}, 64),
        ([65], {}, 256),
        ([513], {}, None),
        ([1, 1, 1, 1, 9], {}, None),
        # Linear attention needs a row of padding beside decodes, and room for prefills.
        ([64], {"is_linear": True}, 64),
        ([1, 63], {"is_linear": True}, 256),
        ([1, 511], {"is_linear": True}, None),
        ([9, 9, 9], {"is_linear": True}, 256),
        ([1, 9], {"media": [0]}, 64),
        ([1, 9], {"media": [1]}, None),
        ([9], {"has_graphs": False}, None),
        ([9], {"hooked": True}, None),
    ],
)
def test_a_batch_gets_the_smallest_graph_that_can_serve_it(lengths, options, expected):
    assert choose(lengths, **options) == expected


def test_a_wrapped_attention_or_module_is_noticed(monkeypatch):
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    model, impl = torch.nn.Linear(1, 1), object.__new__(FlashAttentionImpl)
    skipped = SkippedCode(model, [SimpleNamespace(impl=impl)])
    for owner, words in (FlashAttentionImpl, "wrapped"), (model, "replaced"):
        assert skipped.why_needed() is None
        with monkeypatch.context() as patch:
            patch.setattr(owner, "forward", lambda *_: None)
            assert words in skipped.why_needed()


def test_padding_is_at_most_an_eighth_from_1024_tokens():
    grid = sizes.grid(8000)
    assert grid[-1] == 8000 and len(grid) == 40
    assert all(b <= 1.125 * a for a, b in itertools.pairwise(grid) if a >= 1024)
    assert sizes.grid(15) == []


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, False),
        ({"decode_cudagraph_capture_request_sizes": [1]}, False),
        ({"max_cudagraph_capture_size": 512}, True),
        ({"max_prefill_cudagraph_capture_tokens": 0}, True),
    ],
)
def test_a_worker_knows_whether_the_user_set_sizes(given, expected):
    compilation = VllmConfig(
        compilation_config=CompilationConfig(**given)
    ).compilation_config
    VllmConfig(compilation_config=compilation)  # As for a drafter.
    assert user_set_capture_sizes(pickle.loads(pickle.dumps(compilation))) == expected


@pytest.mark.parametrize(
    ("gpu_ms", "weights_gib", "is_hybrid", "expected"),
    [
        (90, 30, False, 8192),  # The host is always the slower side.
        (380, 30, False, 2304),
        (380, 30, True, 3328),
        (4000, 30, False, 512),  # Never fewer than vLLM's own.
        (90, 105, False, 3328),  # The KV cache is small.
    ],
)
def test_graphs_end_where_the_gpu_or_the_memory_says(
    monkeypatch, gpu_ms, weights_gib, is_hybrid, expected
):
    reserved = []

    def seconds(_, tokens):
        reserved.append(GIB * tokens // 8192)
        return max(0.09, gpu_ms / 1000 * tokens / 8192)

    answers = {
        "empty_cache": reserved.clear,
        "memory_reserved": lambda: weights_gib * GIB + sum(reserved),
        "get_memory_info": lambda: ((140 - weights_gib) * GIB, 140 * GIB),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.accelerator, name, answer)
    monkeypatch.setattr(sizes, "_seconds", seconds)
    runner = SimpleNamespace(
        cache_config=SimpleNamespace(
            kv_cache_memory_bytes=None, gpu_memory_utilization=0.9
        ),
        model_config=SimpleNamespace(
            get_total_num_hidden_layers=lambda: 48, is_hybrid=is_hybrid
        ),
        compilation_config=SimpleNamespace(max_prefill_cudagraph_capture_tokens=512),
    )
    assert sizes.worthwhile(runner, sizes.grid(8192))[-1] == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"a1_scale": torch.ones(1)}, False),
        ({"per_act_token_quant": True}, False),
        ({"block_shape": [128, 128]}, False),
    ],
)
def test_a_scale_that_padding_would_change_is_recognised(options, expected):
    experts = FusedMoEQuantConfig.make(torch.float8_e4m3fn, **options)
    layer = SimpleNamespace(quant_method=SimpleNamespace(moe_quant_config=experts))
    assert eligibility._scales_by_batch(layer) == expected


@pytest.mark.parametrize(("breaks", "expected"), [(2, False), (3, True)])
def test_eager_code_beside_attention_is_noticed(monkeypatch, breaks, expected):
    capture = BreakableCUDAGraphCapture()
    capture._num_eager_breaks = breaks
    pieces = SimpleNamespace(entries={16: SimpleNamespace(capture=capture)})
    runner = SimpleNamespace(
        speculator=SimpleNamespace(draft_attn_layer_names={"c"}),
        cudagraph_manager=SimpleNamespace(breakable_cg_runner=pieces),
    )
    group = SimpleNamespace(layer_names=["a", "b", "c"])
    monkeypatch.setattr(eligibility, "groups_of", lambda _: [group])
    assert eligibility._has_other_breaks(runner) == expected
