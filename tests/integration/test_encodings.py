# SPDX-License-Identifier: Apache-2.0
"""No kernel or graph decodes reloaded weights as it did those before them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration import int4_encodings
from tests.integration.moe_block.loading import HAS_CARD, run_module
from tests.marks import needs_block
from vllm_overlay.suites.deepseek_v4.model import distance

pytestmark = needs_block
UNCOMPILED = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
ENGINES = {"graphs": UNCOMPILED, "compiled": {}, "eager": {"enforce_eager": True}}
# The weights that stay above -8 in each checkpoint. An engine loads them in this order.
STAGES = {"first": "none", "experts": "experts", "dense": "o_proj", "second": "none"}
FORCED = {"VLLM_OVERLAY_MOE_BACKEND": "block", "VLLM_OVERLAY_LINEAR_GEMV": "always"}
# In its default mode, stock cannot reload Humming's weights at all.
RELOADING = {"VLLM_RELOAD_MODE": "layerwise", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
# Between a fresh engine's kernels and stock's. Other weights are further than 0.5.
TOLERANCE = 0.03


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    work = tmp_path_factory.mktemp("encodings")
    for seed, (name, narrow) in enumerate(STAGES.items()):
        int4_encodings.write(work / name, narrow, seed)

    def start(engine, *stages):
        result = work / f"{engine}-{len(stages)}-{stages[0]}.json"
        arguments = (
            result,
            json.dumps(ENGINES[engine]),
            *(work / name for name in stages),
        )
        module = "tests.integration.int4_encodings"
        done = run_module(module, *arguments, **RELOADING, **FORCED)
        found = dict(zip(stages, json.loads(result.read_text()), strict=True))
        return found | {"log": done.stdout + done.stderr}

    with ThreadPoolExecutor(8) as pool:
        names = ENGINES if HAS_CARD else ["graphs"]
        runs = {name: pool.submit(start, name, *STAGES) for name in names}
        if HAS_CARD:
            runs |= {stage: pool.submit(start, "eager", stage) for stage in STAGES}
    return lambda name: runs[name].result()


def test_graphs_pause_while_an_encoding_is_not_the_captured_one(play):
    run = play("graphs")
    assert [run[stage]["graph"] for stage in STAGES] == ["FULL", "NONE", "NONE", "FULL"]
    assert "the model now runs eagerly" in run["log"]


def test_an_eager_call_takes_no_kernel_for_another_encoding(play):
    experts, dense = (play("graphs")[stage]["calls"] for stage in ("experts", "dense"))
    assert experts["moe-dispatch"] == 0 < dense["moe-dispatch"]
    assert experts["linear-gemv"] > 0 and dense["linear-gemv"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("engine", ENGINES)
def test_it_answers_as_a_fresh_engine(play, engine, stage):
    ours, fresh = (play(name)[stage]["logprobs"] for name in (engine, stage))
    print(f"{engine}, {stage}: {distance(ours, fresh):.4f}")
    assert distance(ours, fresh) < TOLERANCE
    other = "second" if stage == "first" else "first"
    assert distance(ours, play(other)[other]["logprobs"]) > 0.5
