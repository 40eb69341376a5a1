# SPDX-License-Identifier: Apache-2.0
"""One seeded layer of GLM-5 through `vllm.LLM`, whose indexer every arm feeds alike."""

from contextlib import ExitStack

import pytest

from tests.integration.traces import STEPS, overlap
from vllm_overlay.harness import models
from vllm_overlay.suites.deepseek_v4 import model
from vllm_overlay.suites.deepseek_v4.engine import Engine
from vllm_overlay.suites.popular.models import MODELS

pytestmark = pytest.mark.gpu
PROMPTS = {"short": 2048 - 12, "long": 131072 - 12}
# The linear GEMV does not round its input to FP8, so the queries would differ.
ALIKE = {"VLLM_OVERLAY_LINEAR_GEMV": "0"}
ARMS = {
    "stock": {"VLLM_OVERLAY_DISABLE": "all"},
    "fused": ALIKE | {"VLLM_OVERLAY_INDEXER_BACKEND": "fused"},
    "calibrated": ALIKE,
}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    work = tmp_path_factory.mktemp("glm5")
    small = {"num_hidden_layers": 1, "vocab_size": model.VOCABULARY}
    models.write_config(work / "model", MODELS["glm-5"].config | small)
    options = {
        "max_model_len": 140000,
        "max_num_seqs": 2,
        "kv_cache_memory_bytes": 1 << 29,
        "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
    }
    with ExitStack() as stack:
        yield {
            arm: stack.enter_context(
                Engine(work / "model", work / f"{arm}.log", variables, **options)
            )
            for arm, variables in ARMS.items()
        }


@pytest.mark.parametrize("name", PROMPTS)
@pytest.mark.parametrize("arm", ["fused", "calibrated"])
def test_each_step_selects_stocks_keys(engines, arm, name):
    prompt = model.prompt(PROMPTS[name])
    stock, ours = (engines[each]("trace", prompt, STEPS) for each in ("stock", arm))
    assert len(ours["keys"]) >= STEPS - 1
    for row, keys in ours["keys"].items():
        assert len(keys) == min(row[0] + 1, 2048)
        assert overlap(keys, stock["keys"][row]) > 0.99
    bounds = {bound for bound, _ in ours["graphs"]}
    assert (2048 in bounds) == (name == "short")


def test_the_routes_ran(engines):
    assert set(engines["fused"]("routes")) == {"fused"}
    assert engines["calibrated"]("routes")
    assert "not calibrated" not in engines["calibrated"].log.read_text()
