# SPDX-License-Identifier: Apache-2.0
"""Under a seeded random schedule, step graphs change no token, text or logprob."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.integration.step_graphs import models
from tests.integration.step_graphs.cases import Case, each_of, play, play_selected
from tests.marks import needs_patch

pytestmark = needs_patch("step-graphs")
TEXT = ("stop string", "EOS", "reloaded", "slept")


def mtp(**more):
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2} | more}


def drafts(method):
    """Some are accepted whatever they are, so they show in the output."""
    speculation = {
        "method": method,
        "num_speculative_tokens": 3,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": 2,
    }
    source = (
        {"prompt_lookup_max": 2, "prompt_lookup_min": 1}
        if method == "ngram"
        else {"model": "drafter"}
    )
    return {"speculative_config": speculation | source}


METHODS = ("eagle", "eagle3", "dflash", "dspark", "ngram", "draft_model")
TRITON = {"moe_backend": "triton"}
HYBRID = TRITON | {"gdn_prefill_backend": "triton", "enable_prefix_caching": True}
SOME_DRAFTS = mtp(rejection_sample_method="synthetic", synthetic_acceptance_length=2)
# With stale block counts, a hybrid model's engine crashes.
SEEDS = ("stale seeds",)
V4 = TRITON | {"kv_cache_dtype": "fp8"}
V4_1 = {"language_model_only": True, "skip_tokenizer_init": True}
V4_1 |= {"engram_config": {"cpu_offload": False}}
# Decode steps cross this bound. Below 2048 tokens the indexer has no ties to break.
BUCKET = {"VLLM_OVERLAY_CONTEXT_BUCKETS": "100"}
# So few blocks that the scheduler preempts by itself.
CROWDED = {"max_model_len": 384, "block_size": 16, "num_gpu_blocks_override": 30}
CASES = {
    "cpu": Case(
        models.llama,
        {
            "max_num_seqs": 3,
            "max_model_len": 128,
            "block_size": 16,
            "kv_cache_memory_bytes": 1 << 20,
            "compilation_config": {
                "mode": 0,
                "cudagraph_mode": "FULL_DECODE_ONLY",
                "custom_ops": ["none"],
                "decode_cudagraph_capture_request_sizes": [1, 3],
            },
            "kernel_config": {
                "enable_jit_warmup": False,
                "enable_flashinfer_autotune": False,
                "ir_op_priority": {
                    name: ["native"] for name in ("rms_norm", "fused_add_rms_norm")
                },
            },
        },
        TEXT,
        setup={"absent_card": True, "steps": 100, "longest_prompt": 32},
        faults=(*Case.faults, "stale penalties"),
    ),
    "smollm2": Case(models.smollm2, CROWDED, TEXT),
    # With torch.compile, both kinds of model graph, and vLLM's own warm-up.
    "defaults": Case(
        models.llama, CROWDED | {"compilation_config": {}, "kernel_config": {}}, TEXT
    ),
    # vLLM sizes the cache itself, and maps its memory only after the capture.
    "profiled": Case(
        models.llama, {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.1}
    ),
    "synchronous": Case(models.llama, {"async_scheduling": False}),
    "tensor-parallel": Case(
        models.llama,
        {
            "tensor_parallel_size": 2,
            "block_size": 16,
            "distributed_executor_backend": "external_launcher",
            "disable_custom_all_reduce": torch.cuda.device_count() < 2,
        },
        setup={"steps": 200},
    ),
    "mla": Case(models.v2_lite, TRITON),
    "gpt-oss": Case(models.gpt_oss, TRITON),
    # That cache puts it on FlashAttention 4.
    "gpt-oss-fp8": Case(models.gpt_oss, TRITON | {"kv_cache_dtype": "fp8"}),
    "qwen3.5": Case(models.qwen3_5_with_vision, HYBRID, faults=SEEDS),
    "qwen3.5-mtp": Case(
        models.qwen3_5, HYBRID | mtp(), ("accepted draft",), faults=SEEDS
    ),
    "v4": Case(models.v4, V4, (), BUCKET),
    "v4-mtp": Case(
        models.v4,
        V4 | SOME_DRAFTS,
        ("accepted draft",),
        BUCKET,
    ),
}
# It fills the prompt's KV cache with a constant, as if another engine had sent it.
CONNECTOR = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
CASES["connector"] = Case(models.llama, {"kv_transfer_config": CONNECTOR})
CASES["cpu-connector"] = replace(
    CASES["cpu"],
    options=CASES["cpu"].options | CASES["connector"].options,
    events=(),
    setup=CASES["cpu"].setup | {"steps": 200},
    faults=SEEDS,
)
# What other GPUs have by default.
OTHER_GPUS = {"VLLM_OVERLAY_OTHER_GPUS": "1"}
VERSION_2 = {"attention_config": {"flash_attn_version": 2}}
CASES["flash-attention-2"] = Case(models.llama, VERSION_2)
CASES["flashinfer"] = Case(
    models.llama, {"attention_backend": "FLASHINFER"}, variables=OTHER_GPUS
)
# Ampere and Ada have only the kernels that plan on the host.
NATIVE = {"attention_config": {"backend": "FLASHINFER", "use_trtllm_attention": False}}
CASES["flashinfer-native"] = Case(models.llama, NATIVE, variables=OTHER_GPUS)
# FlashInfer needs a GPU, so FlashAttention's builder is left to the host in its place.
CASES["cpu-planned"] = replace(
    CASES["cpu"],
    events=(),
    variables=OTHER_GPUS,
    setup=CASES["cpu"].setup | {"plans_on_host": True},
    faults=("stale plan",),
)
DATA_PARALLEL = {
    "data_parallel_size": 2,
    "enable_expert_parallel": True,
    "distributed_executor_backend": "external_launcher",
}
# test_families.py plays these without a GPU.
FAMILIES = {
    "triton-attention": Case(models.llama, {"attention_backend": "TRITON_ATTN"}),
    "qwen3-vl": Case(models.qwen3_vl, TRITON | {"skip_mm_profiling": True}),
    "v3.2-two-ranks": Case(
        partial(models.sparse_mla, name="v3.2"),
        TRITON | CASES["tensor-parallel"].options | SOME_DRAFTS | {"block_size": 64},
    ),
    "glm-5-fp8": Case(partial(models.sparse_mla, name="glm-5"), V4 | SOME_DRAFTS),
    "v4.1": Case(models.v4_1, V4 | V4_1),
    "qwen4": Case(models.qwen4, HYBRID, faults=SEEDS),
    "qwen4-mtp": Case(models.qwen4, HYBRID | SOME_DRAFTS, faults=SEEDS),
    "nemotron": Case(models.nemotron, HYBRID, faults=SEEDS),
    "nemotron-mtp": Case(models.nemotron, HYBRID | SOME_DRAFTS, faults=SEEDS),
    "data-parallel": Case(models.gpt_oss, TRITON | DATA_PARALLEL),
    "data-parallel-mtp": Case(
        models.nemotron, HYBRID | DATA_PARALLEL | SOME_DRAFTS, faults=SEEDS
    ),
    "kimi-k3": Case(models.kimi_k3, TRITON, faults=SEEDS),
    "kimi-k3-ngram": Case(models.kimi_k3, TRITON | drafts("ngram"), faults=SEEDS),
    "gemma-4": Case(models.gemma4, TRITON),
    "gemma-4-assistant": Case(
        partial(models.gemma4, both_ways=None), TRITON | drafts("mtp")
    ),
}
CASES |= FAMILIES
for method in METHODS:
    write, options = partial(models.llama_with_drafter, method=method), drafts(method)
    CASES[method] = Case(write, options, ("accepted draft",))
    CASES[f"cpu-{method}"] = replace(
        CASES[method],
        options=CASES["cpu"].options | options | {"kv_cache_memory_bytes": 1 << 22},
        setup=CASES["cpu"].setup | {"steps": 60},
        faults=SEEDS,
    )
every_case = each_of(CASES)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    return play_selected(request, tmp_path_factory, CASES)


@every_case
def test_every_request_ends_as_without_them(runs, name):
    for rank in runs(name):
        leader = rank if "data-parallel" in name else runs(name)[0]
        assert rank["on"]["outcomes"] == leader["off"]["outcomes"]
        assert rank["on"]["connector"] == leader["off"]["connector"]
        assert bool(rank["on"]["connector"]) == ("connector" in name)


@every_case
def test_the_schedule_met_every_event_and_most_steps_replayed(runs, name):
    first, *others = runs(name)
    seen, calls = first["on"]["seen"], first["on"]["calls"]
    print(f"{name}: {calls}, {seen}")
    always = ("aborted", "preempted", "prefix hit", "length", "stop token")
    assert {*always, *CASES[name].events} <= set(seen)
    assert calls["stock step"] > 0
    # Data-parallel engines replay only while their batches pad to the same size.
    # With Qwen4's drafts, requests end so soon that half of the steps have a prefill.
    least = calls["stock step"] * (0.8 if name == "qwen4-mtp" else 1)
    assert calls["inputs"] > (10 if "data-parallel" in name else least)
    assert calls["inputs"] == calls["sampling"] + calls["stock sampling"]
    assert min(calls["sampling"], calls["stock sampling"]) >= 5
    is_planned = "flashinfer" in name or name in ("cpu-planned", "v4.1")
    assert calls.get("planned", 0) == calls["inputs"] * is_planned
    assert first["off"]["calls"] == {}
    if "data-parallel" not in name:
        assert all(rank["on"]["calls"] == calls for rank in others)


@every_case
def test_a_stale_input_fails_the_comparison(runs, name):
    first = runs(name)[0]
    for way in CASES[name].faults:
        assert first[way]["outcomes"] != first["off"]["outcomes"], way


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["smollm2"])
def test_the_capture_leaves_no_trace(runs, name, tmp_path):
    """The other engine never had the patch."""
    (stock,) = play(tmp_path, CASES[name], ["on"], VLLM_OVERLAY_DISABLE="step-graphs")
    assert stock["on"]["calls"] == {}
    assert runs(name)[0]["on"]["outcomes"] == stock["on"]["outcomes"]


@each_of(["cpu-planned"])
def test_on_other_gpus_a_start_compares_a_replay_with_an_eager_step(runs, name):
    inputs, sampling = runs(name)[0]["refusals"]
    assert "a replay's inputs differ from an eager step's" in inputs
    assert "a replay's tokens differ from an eager step's" in sampling
