# SPDX-License-Identifier: Apache-2.0
"""A seeded DeepSeek-V4 through `vllm.LLM`: stock, and the overlay on each route."""

import pytest

from tests.integration.traces import MIN_OVERLAP, TOLERANCE, compare, traced
from vllm_overlay.suites.deepseek_v4 import model
from vllm_overlay.suites.deepseek_v4.engine import Engine

pytestmark = pytest.mark.gpu
# Two cross a bound as they decode. The third's last chunk fits a PIECEWISE graph.
PROMPTS = {"short": 2048 - 12, "long": 131072 - 12, "chunked": 8192 + 40}
STOCK = {"VLLM_OVERLAY_DISABLE": "all"}
ROUTE = "VLLM_OVERLAY_INDEXER_BACKEND"
# The variables, and the number of draft tokens.
ARMS = {
    "stock": (STOCK, 0),
    "fused": ({ROUTE: "fused"}, 0),
    "tiled": ({ROUTE: "tiled", "VLLM_OVERLAY_INDEXER_WORKSPACE_MB": "12"}, 0),
    "upstream": ({ROUTE: "upstream"}, 0),
    "stock-drafts": (STOCK, 5),
    "fused-drafts": ({ROUTE: "fused"}, 5),
}
OVERLAYS = [arm for arm in ARMS if not arm.startswith("stock")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    work = tmp_path_factory.mktemp("dsv4")
    model.write_config(work / "model", (0, 4, 128, 4))

    def start(arm):
        variables, drafts = ARMS[arm]
        mtp = {"method": "mtp", "num_speculative_tokens": drafts}
        return Engine(
            work / "model",
            work / f"{arm}.log",
            variables,
            max_model_len=140000,
            max_num_seqs=2,
            kv_cache_memory_bytes=3 << 29,
            enable_prefix_caching=False,
            compilation_config={"prefill_cudagraph_capture_token_sizes": [64]},
            speculative_config=mtp if drafts else None,
        )

    with traced(start, ARMS, PROMPTS) as runs:
        yield runs


@pytest.mark.parametrize("name", PROMPTS)
@pytest.mark.parametrize("arm", OVERLAYS)
def test_keys_and_log_probabilities_match_stock(runs, arm, name):
    distance, overlap = compare(runs, arm, name)
    assert distance < TOLERANCE
    assert overlap > MIN_OVERLAP


@pytest.mark.parametrize("name", ["long", "chunked"])
def test_wrong_keys_fail_the_comparison(runs, name):
    distance, overlap = compare(runs, "wrong", name)
    assert distance > TOLERANCE
    assert overlap < 0.1


@pytest.mark.parametrize("arm", OVERLAYS)
def test_the_forced_route_ran(runs, arm):
    assert set(runs(arm, "routes")) == {arm.removesuffix("-drafts")}


@pytest.mark.parametrize(
    ("arm", "name", "bounds"),
    [
        ("stock", "short", [None]),
        ("fused", "short", [2048, None]),
        ("fused", "long", [None]),
        ("fused-drafts", "short", [2048, None]),
        ("upstream", "short", [2048, None]),
        ("tiled", "short", [2048, 4096]),
        ("tiled", "long", [131072, None]),
    ],
)
def test_a_growing_request_moves_on_to_the_next_graph(runs, arm, name, bounds):
    graphs = runs(arm, name)["graphs"]
    assert list(dict.fromkeys(bound for bound, _ in graphs)) == bounds
    assert all(length <= bound for bound, length in graphs if bound)


@pytest.mark.parametrize("arm", OVERLAYS)
def test_a_late_chunk_under_piecewise_still_selects(runs, arm):
    trace = runs(arm, "chunked")
    assert trace["piecewise"] == PROMPTS["chunked"]
    assert all(max(keys) >= 512 for keys in trace["keys"].values())
