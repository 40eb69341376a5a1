# SPDX-License-Identifier: Apache-2.0
"""Under a seeded random schedule, step graphs change no token, text or logprob."""

import json
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
import torch

from tests.integration.ranks import rank_variables
from tests.integration.step_graphs import models
from tests.marks import needs_patch
from tests.sandbox import ROOT, run
from tests.targets import absent_card_environment
from vllm_overlay.core import launch

pytestmark = needs_patch("step-graphs")
TEXT = ("stop string", "EOS", "reloaded", "slept")


@dataclass(frozen=True)
class Case:
    write: Callable
    options: dict = field(default_factory=dict)
    # What the schedule must have met, besides what it always does.
    events: tuple = ()
    variables: dict = field(default_factory=dict)
    setup: dict = field(default_factory=dict)
    faults: tuple = ("stale blocks", "stale seeds")


def mtp(**more):
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2} | more}


TRITON = {"moe_backend": "triton"}
HYBRID = TRITON | {"gdn_prefill_backend": "triton", "enable_prefix_caching": True}
# With stale block counts, a hybrid model's engine crashes.
SEEDS = ("stale seeds",)
V4 = TRITON | {"kv_cache_dtype": "fp8"}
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
    "qwen3.5": Case(models.qwen3_5_with_vision, HYBRID, faults=SEEDS),
    "qwen3.5-mtp": Case(
        models.qwen3_5, HYBRID | mtp(), ("accepted draft",), faults=SEEDS
    ),
    "v4": Case(models.v4, V4, (), BUCKET),
    "v4-mtp": Case(
        models.v4,
        V4 | mtp(rejection_sample_method="synthetic", synthetic_acceptance_length=2),
        ("accepted draft",),
        BUCKET,
    ),
}
every_case = pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n == "cpu" else pytest.mark.gpu) for n in CASES],
)


def play(work, case, ways=(), script="engine", **variables):
    """Each rank's runs, by way."""
    ways = ways or ("off", "on", *case.faults)
    setup = {"steps": 500, "longest_prompt": 2048, "ways": ways} | case.setup
    limit = case.options.get("max_model_len", 2048)
    setup["longest_prompt"] = min(setup["longest_prompt"], limit * 3 // 4)
    setup["options"] = case.options
    case.write(work / "model")
    if "reloaded" in case.events:
        case.write(work / "other", seed=1)
        setup["other_weights"] = str(work / "other")
    env = launch.environment(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    env["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    if "absent_card" in setup:
        env = absent_card_environment(VLLM_DISABLE_PYNCCL="1")
    env["VLLM_MAX_STOP_STRINGS"] = "32"
    env["VLLM_OVERLAY_LINEAR_GEMV"] = "always"  # Or timings would choose kernels.

    def rank(number, own):
        result = work / f"rank-{number}.json"
        engine = (sys.executable, "-m", f"tests.integration.step_graphs.{script}")
        command = ("timeout", "800", *engine, result, work / "model", json.dumps(setup))
        done = run(*command, env=env | case.variables | variables | own, check=False)
        log = done.stdout + done.stderr
        result.with_suffix(".log").write_text(log)
        assert done.returncode == 0, log[-6000:]
        return json.loads(result.read_text())

    ranks = rank_variables(case.options.get("tensor_parallel_size", 1))
    with ThreadPoolExecutor() as pool:
        return list(pool.map(rank, range(len(ranks)), ranks))


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """The engines of all the selected cases start side by side."""
    selected = {
        item.callspec.params["name"]
        for item in request.session.items
        if getattr(item, "module", None) is request.module
        and hasattr(item, "callspec")
        and not item.get_closest_marker("skip")
    }
    with ThreadPoolExecutor(len(CASES)) as pool:
        played = {
            name: pool.submit(play, tmp_path_factory.mktemp(name), CASES[name])
            for name in selected - {"profiled"}
        }
    if "profiled" in selected:  # Alone, or it would count the others' memory.
        with ThreadPoolExecutor() as pool:
            work = tmp_path_factory.mktemp("profiled")
            played["profiled"] = pool.submit(play, work, CASES["profiled"])
    return lambda name: played[name].result()


@every_case
def test_every_request_ends_as_without_them(runs, name):
    for rank in runs(name):
        assert rank["on"]["outcomes"] == runs(name)[0]["off"]["outcomes"]


@every_case
def test_the_schedule_met_every_event_and_most_steps_replayed(runs, name):
    first, *others = runs(name)
    seen, calls = first["on"]["seen"], first["on"]["calls"]
    print(f"{name}: {calls}, {seen}")
    always = ("aborted", "preempted", "prefix hit", "length", "stop token")
    assert {*always, *CASES[name].events} <= set(seen)
    assert calls["inputs"] > calls["stock step"] > 0
    assert calls["inputs"] == calls["sampling"] + calls["stock sampling"]
    assert min(calls["sampling"], calls["stock sampling"]) >= 5
    assert first["off"]["calls"] == {}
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
