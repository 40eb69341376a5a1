# SPDX-License-Identifier: Apache-2.0
"""A seeded DeepSeek-V4.1 through `vllm.LLM`: stock, and with the fused indexer."""

import statistics
from contextlib import ExitStack

import pytest

from tests import v41
from tests.integration.test_dsv4 import MIN_OVERLAP, TOLERANCE
from tests.integration.test_glm5 import overlap
from vllm_overlay.suites.deepseek_v4 import model
from vllm_overlay.suites.deepseek_v4.engine import Engine

pytestmark = pytest.mark.gpu
STEPS = 24
# The first leaves the short graph as it decodes.
PROMPTS = {"short": 512 - 12, "long": 8192 - 12}
ARMS = {
    "stock": {"VLLM_OVERLAY_DISABLE": "all"},
    "fused": {"VLLM_OVERLAY_INDEXER_BACKEND": "fused"},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    work = tmp_path_factory.mktemp("v41")
    v41.write_config(work / "model")
    options = {
        "max_model_len": 16384,
        "max_num_seqs": 2,
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": 1 << 29,
        "enable_prefix_caching": False,
        "language_model_only": True,
        "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
    }

    def trace(engine):
        return {
            name: engine.send("trace", model.prompt(tokens), STEPS)
            for name, tokens in PROMPTS.items()
        } | {"routes": engine.send("routes")}

    with ExitStack() as stack:
        engines = {
            arm: stack.enter_context(
                Engine(work / "model", work / f"{arm}.log", variables, **options)
            )
            for arm, variables in ARMS.items()
        }
        sent = {arm: trace(engine) for arm, engine in engines.items()}
        engines["wrong"] = engines["fused"]
        engines["wrong"].send("select_wrong_keys")
        sent["wrong"] = trace(engines["wrong"])
        yield lambda arm, name: engines[arm].wait(sent[arm][name])


def is_like_stock(runs, arm, name):
    """By the log-probabilities, and by the last indexer's keys."""
    ours, stock = runs(arm, name), runs("stock", name)
    assert len(ours["keys"]) >= STEPS - 1
    distance = model.distance(ours["logprobs"], stock["logprobs"])
    shared = statistics.median(
        overlap(keys, stock["keys"][row]) for row, keys in ours["keys"].items()
    )
    print(f"{arm}, {name}: distance {distance:.4f}, overlap {shared:.3f}")
    return distance < TOLERANCE and shared > MIN_OVERLAP


@pytest.mark.parametrize("name", PROMPTS)
def test_keys_and_log_probabilities_match_stock(runs, name):
    assert is_like_stock(runs, "fused", name)


def test_wrong_keys_fail_the_comparison(runs):
    assert not is_like_stock(runs, "wrong", "long")


def test_the_short_graph_selects_every_key_and_the_long_one_is_fused(runs):
    trace = runs("fused", "short")
    assert list(dict.fromkeys(bound for bound, _ in trace["graphs"])) == [512, None]
    for (position, *_), keys in trace["keys"].items():
        assert position >= 512 or keys == set(range(position + 1))
    assert runs("fused", "routes")["fused"] > 0
