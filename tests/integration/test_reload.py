# SPDX-License-Identifier: Apache-2.0
"""After a weight reload, and after sleep, an engine answers as a fresh one does."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tests.integration.step_graphs.models import qwen3_5_checkpoint
from tests.sandbox import run
from vllm_overlay.core import launch
from vllm_overlay.harness.random_model import write_model
from vllm_overlay.suites.deepseek_v4.model import distance
from vllm_overlay.suites.dsv4_portable.sample import write_checkpoint
from vllm_overlay.suites.moe_dispatch.block_models import has_block

pytestmark = pytest.mark.gpu
SCRIPT = Path(__file__).with_name("reloading.py")
MOE = {"prompt_tokens": 20, "max_model_len": 64, "kv_cache_memory_bytes": 1 << 26}
# Its decode steps cross from the short context bucket into the indexer's graph.
V4 = {
    "prompt_tokens": 2044,
    "max_model_len": 4096,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 1 << 29,
    "kv_cache_dtype": "fp8",
    "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
}
# The checkpoint, the options, the variables, and what the log must say.
ARMS = {
    "moe": (
        partial(write_model, shared=256),
        MOE,
        {
            "VLLM_OVERLAY_MOE_BACKEND": "gemv",
            # The one-token graph is then captured with no eager call before it.
            "VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME": "1",
        },
        "GEMV for the shared expert",
    ),
    "block": (
        partial(write_model, shared=256),
        MOE,
        {"VLLM_OVERLAY_MOE_BACKEND": "block"},
        "fused block from M=1",
    ),
    "gdn": (
        qwen3_5_checkpoint,
        MOE | {"gdn_prefill_backend": "triton"},
        {},
        "1 key heads: M=1",
    ),
    "v4": (write_checkpoint, V4, {}, "Decode indexer: fused"),
    "portable": (write_checkpoint, V4, {"VLLM_OVERLAY_DSV4_PORTABLE": "1"}, "portable"),
}
# The MoE kernels repeat themselves bitwise. For DeepSeek-V4, see traces.py.
TOLERANCES = {"moe": 0, "block": 0, "gdn": 0, "v4": 0.12, "portable": 0.12}
if not has_block():
    del ARMS["block"], ARMS["gdn"]


def run_engine(result, options, *models, **variables):
    """Each stage's log-probabilities, and the log."""
    env = launch.environment(VLLM_ENABLE_V1_MULTIPROCESSING="0", **variables)
    command = (sys.executable, SCRIPT, result, json.dumps(options), *models)
    done = run("timeout", "600", *command, env=env, check=False)
    log = done.stdout + done.stderr
    result.with_suffix(".log").write_text(log)
    assert done.returncode == 0, log[-6000:]
    return json.loads(result.read_text()) | {"log": log}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    work = tmp_path_factory.mktemp("reload")

    def start(arm, *models):
        _, options, variables, _ = ARMS[arm]
        result = work / f"{arm}-{len(models)}.json"
        # Or timings would choose kernels.
        variables = variables | {"VLLM_OVERLAY_LINEAR_GEMV": "always"}
        return run_engine(result, options, *models, **variables)

    def both(arm):
        first, second = (work / f"{arm}-seed-{seed}" for seed in (0, 1))
        ARMS[arm][0](first, seed=0)
        ARMS[arm][0](second, seed=1)
        return pool.submit(start, arm, first, second), pool.submit(start, arm, second)

    with ThreadPoolExecutor(3 * len(ARMS)) as pool:
        engines = {arm: pool.submit(both, arm) for arm in ARMS}
        yield lambda arm: [engine.result() for engine in engines[arm].result()]


@pytest.mark.parametrize("stage", ["reloaded", "level 1", "level 2"])
@pytest.mark.parametrize("arm", ARMS)
def test_it_answers_as_a_fresh_engine(runs, arm, stage):
    reloading, fresh = runs(arm)
    steps = zip(reloading[stage], fresh["fresh"], strict=True)
    worst = max(distance([ours], [theirs]) for ours, theirs in steps)
    print(f"{arm}, {stage}: {worst:.4f}")
    assert worst <= TOLERANCES[arm]


@pytest.mark.parametrize("arm", ARMS)
def test_the_fast_path_ran_and_the_first_weights_fail_the_comparison(runs, arm):
    reloading, fresh = runs(arm)
    assert ARMS[arm][3] in reloading["log"]
    assert arm not in ("block", "gdn") or "any norm after a" in reloading["log"]
    assert "no fused block in a call" not in reloading["log"]
    assert distance(reloading["fresh"], fresh["fresh"]) > 0.5
