# SPDX-License-Identifier: Apache-2.0
"""Under the random schedule, a replayed prefill gives what stock's eager one does."""

from functools import partial

import pytest

from tests.integration.step_graphs import models
from tests.integration.step_graphs.cases import Case, each_of, play, play_selected
from tests.integration.step_graphs.test_exact import CASES as STEPS
from tests.integration.step_graphs.test_exact import (
    CONNECTOR,
    CROWDED,
    METHODS,
    TRITON,
    V4,
    drafts,
    mtp,
)
from tests.marks import needs_patch
from vllm_overlay.suites.dsv4_portable import verdict

pytestmark = needs_patch("prefill-graphs")
# Rounding to BF16 in other kernels. Every fault below is several times as far off.
# DeepSeek-V4 rounds its activations to FP8, and has a tolerance of its own.
TOLERANCE = 0.05
FAULTS = ("hooked", "no replay", "padding has slots")
STATE_FAULTS = ("no initial state", "no checkpoints")
AUTO = {"VLLM_OVERLAY_PREFILL_GRAPHS": "auto"}
BREAKABLE = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}


def case(write, options, events=(), variables=None, faults=(), **setup):
    """As by default, unlike the step graphs' cases: compiled, with graphs in pieces."""
    options = {"compilation_config": {}, "kv_cache_memory_bytes": 1 << 27} | options
    variables = {"VLLM_OVERLAY_PREFILL_GRAPHS": "2048"} | (variables or {})
    return Case(write, options, events, variables, {"steps": 300} | setup, faults)


def hybrid(write, backend, more=None, events=(), **others):
    options = {
        "gdn_prefill_backend": backend,
        "enable_prefix_caching": True,
        "max_num_batched_tokens": 1280,  # More than a block, for a checkpoint.
        "kv_cache_memory_bytes": 1 << 29,
    }
    events = ("checkpoint", *events)
    return case(write, TRITON | options | (more or {}), events, **others)


# Every token takes every expert, so rounding cannot change its route.
TEXT = partial(models.qwen3_5, num_experts=8)
VISION = partial(models.qwen3_5_with_vision, num_experts=8)
TWO_RANKS = STEPS["tensor-parallel"].options
# FlashInfer would take minutes to build its fused all-reduce.
UNFUSED = {"compilation_config": {"pass_config": {"fuse_allreduce_rms": False}}}
ON_CPU = STEPS["cpu"].options | {
    "max_num_batched_tokens": 24,
    "compilation_config": {
        "custom_ops": ["none"],
        "decode_cudagraph_capture_request_sizes": [3],
    },
}
CASES = {
    "cpu": case(
        models.llama,
        ON_CPU,
        ("reloaded",),
        BREAKABLE,
        FAULTS,
        **STEPS["cpu"].setup | {"steps": 50},
    ),
    "cpu-ranks": case(
        models.llama,
        ON_CPU | TWO_RANKS,
        (),
        BREAKABLE,
        **STEPS["cpu"].setup | {"steps": 50},
    ),
    # It saves and loads each layer's KV cache from the layer's own Python.
    "cpu-connector": case(
        models.llama,
        ON_CPU
        | {"kv_transfer_config": CONNECTOR | {"kv_connector": "ExampleConnector"}},
        (),
        BREAKABLE,
        **STEPS["cpu"].setup | {"steps": 50},
    ),
    "cpu-hybrid": hybrid(
        models.tiny_qwen3_5,
        "triton",
        ON_CPU
        | {
            "max_num_batched_tokens": 192,
            "max_model_len": 256,
            "block_size": None,
            # The user's own sizes are kept.
            "compilation_config": ON_CPU["compilation_config"]
            | {"prefill_cudagraph_capture_token_sizes": [32, 192]},
            "kv_cache_memory_bytes": 1 << 23,
        },
        variables=BREAKABLE,
        absent_card=True,
        steps=36,
    ),
    "llama": case(models.llama, CROWDED, ("reloaded", "slept"), faults=FAULTS),
    # The size is measured, the memory is profiled, and vLLM's warm-up runs.
    "profiled": case(
        models.llama,
        {
            "kernel_config": {},
            "kv_cache_memory_bytes": None,
            "num_gpu_blocks_override": 300,
            "gpu_memory_utilization": 0.15,
        },
        variables=AUTO,
    ),
    "tensor-parallel": case(
        models.llama, TWO_RANKS | UNFUSED | {"max_num_batched_tokens": 80}, steps=100
    ),
    "gpt-oss": case(partial(models.gpt_oss, experts=4), TRITON),
    # Its short schedule continues no prefill, so only one of the faults can show.
    "qwen3.5": hybrid(VISION, "triton", faults=STATE_FAULTS[1:]),
    "qwen3.5-flashinfer": hybrid(TEXT, "flashinfer", faults=STATE_FAULTS),
    "qwen3.5-mtp": hybrid(TEXT, "flashinfer", mtp(), ("accepted draft", "with drafts")),
    "mla": case(models.v2_lite, TRITON),
    "v4": case(models.v4, V4 | {"kv_cache_memory_bytes": 1 << 29}),
}
LARGER = {"kv_cache_memory_bytes": 1 << 29}
STATEFUL = STEPS["nemotron"].options | LARGER | {"max_num_batched_tokens": 1280}
FAMILIES = {
    name: case(STEPS[name].write, STEPS[name].options | more, steps=200)
    for name, more in {
        "triton-attention": {},
        "flash-attention-2": {},
        "qwen3-vl": {},
        "gemma-4": {},
        "glm-5-fp8": LARGER,
        "nemotron": STATEFUL,
        "kimi-k3": LARGER,
    }.items()
}
# Two of its prefills meet only in a longer schedule, and with room for a whole block.
FAMILIES["qwen4"] = case(models.qwen4, STATEFUL | {"max_num_batched_tokens": 2048})
FAMILIES["flashinfer"] = case(
    models.llama, STEPS["flashinfer"].options, variables=STEPS["flashinfer"].variables
)
CASES |= FAMILIES
for method in METHODS:
    write, events = STEPS[method].write, ("with drafts",)
    CASES[method] = case(write, drafts(method), events)
    options = ON_CPU | drafts(method) | {"kv_cache_memory_bytes": 1 << 22}
    setup = STEPS["cpu"].setup | {"steps": 50}
    CASES[f"cpu-{method}"] = case(write, options, events, BREAKABLE | AUTO, **setup)
IN_PIECES = ("mla", "v4", "cpu-connector", *FAMILIES.keys() - {"qwen3-vl"})


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    def shadowed(work, case):
        return play(work, case, ("on", *case.faults), "prefill_graphs.engine")

    return play_selected(request, tmp_path_factory, CASES, shadowed)


def worst(run):
    """Rounding may give a token another expert, so one in a hundred does not count."""
    errors = run["output errors"], run["cache errors"]
    return max(each[-1 - len(each) // 100] for each in errors if each)


@each_of(CASES)
def test_outputs_and_caches_are_stocks(runs, name):
    for rank in runs(name):
        print(f"{name}: {worst(rank['on']):.4f}")
        assert worst(rank["on"]) < (verdict.TOLERANCE if name == "v4" else TOLERANCE)
        assert "not finite" not in rank["on"]["seen"]


@each_of(CASES)
def test_padding_reaches_no_cache_and_no_output(runs, name):
    for rank in runs(name):
        assert rank["on"]["seen"]["padded"] >= 5
        assert not {"stray write", "padding mattered"} & set(rank["on"]["seen"])


@each_of(CASES)
def test_the_schedule_met_every_event_and_most_prefills_replayed(runs, name):
    first, *others = runs(name)
    seen, calls = first["on"]["seen"], first["on"]["calls"]
    always = ("mixed", "several prefills", "continued", "preempted", "prefix hit")
    if name == "cpu-hybrid":  # In the interpreter, it has time for only a few requests.
        always = always[:1]
    assert {*always, *CASES[name].events} <= set(seen)
    replayed = calls["pieces" if name in IN_PIECES else "whole"]
    assert replayed == seen["step"] > calls.get("stock", 0) / 2
    assert all(rank["on"]["calls"] == calls for rank in others)


@each_of([name for name in CASES if CASES[name].faults])
def test_each_fault_shows_and_a_hook_leaves_the_step_to_stock(runs, name):
    first = runs(name)[0]
    for way in CASES[name].faults:
        run = first[way]
        if way == "hooked":
            assert set(run["calls"]) == {"stock"}
            assert run["decisions"][-1].endswith("ForCausalLM has a hook.")
        elif way == "padding has slots":
            assert run["seen"]["stray write"]
        else:
            assert max(run["output errors"] + run["cache errors"]) > 4 * TOLERANCE, way
