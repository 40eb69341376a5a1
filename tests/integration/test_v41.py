# SPDX-License-Identifier: Apache-2.0
"""A seeded DeepSeek-V4.1 through `vllm.LLM`: stock, and with the fused indexer."""

import pytest

from tests import v41
from tests.integration.traces import MIN_OVERLAP, TOLERANCE, compare, traced
from vllm_overlay.suites.deepseek_v4.engine import Engine

pytestmark = pytest.mark.gpu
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

    def start(arm):
        return Engine(work / "model", work / f"{arm}.log", ARMS[arm], **options)

    with traced(start, ARMS, PROMPTS) as runs:
        yield runs


@pytest.mark.parametrize("name", PROMPTS)
def test_keys_and_log_probabilities_match_stock(runs, name):
    assert runs("fused", name)["keys"].keys() <= runs("stock", name)["keys"].keys()
    distance, overlap = compare(runs, "fused", name)
    assert distance < TOLERANCE
    assert overlap > MIN_OVERLAP


def test_wrong_keys_fail_the_comparison(runs):
    distance, overlap = compare(runs, "wrong", "long")
    assert distance > TOLERANCE
    assert overlap < 0.1


def test_the_short_graph_selects_every_key_and_the_long_one_is_fused(runs):
    trace = runs("fused", "short")
    assert list(dict.fromkeys(bound for bound, _ in trace["graphs"])) == [512, None]
    for (position, *_), keys in trace["keys"].items():
        assert position >= 512 or keys == set(range(position + 1))
    assert runs("fused", "routes")["fused"] > 0
