# SPDX-License-Identifier: Apache-2.0
"""A small model of each family passes `compare`, with seeded weights."""

import json
import os
import sys
from functools import partial

import pytest

from tests.integration.step_graphs import models
from tests.integration.test_real_weights import FORCED, OPTIONS
from tests.marks import needs_block
from tests.sandbox import ROOT, run
from vllm_overlay.core import launch
from vllm_overlay.harness.random_model import write_tokenizer

pytestmark = [pytest.mark.gpu, pytest.mark.full, needs_block]
# In nats. The logits vary by 1, so unrelated predictions would diverge by about 1.
MOST_DIVERGENCE = 0.02
HYBRID = "--gdn-prefill-backend=triton"
# What writes the model, and its further options.
FAMILIES = {
    "qwen3.6": (partial(models.tiny_qwen3_5, vocab_size=320), HYBRID),
    "qwen3-vl": (models.qwen3_vl, "--skip-mm-profiling"),
    "qwen4": (models.qwen4, HYBRID),
    "nemotron": (models.nemotron,),
    "gemma-4": (models.gemma4,),
    "kimi-k3": (models.kimi_k3,),
    "glm-5": (partial(models.sparse_mla, name="glm-5"), "--kv-cache-dtype=fp8"),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_it_predicts_as_stock_does(tmp_path, name):
    write, *options = FAMILIES[name]
    model, result = tmp_path / "model", tmp_path / "result.json"
    write(model)
    if not (model / "tokenizer.json").exists():
        write_tokenizer(model, 320)
    options += ["--moe-backend=triton", "--load-format=seeded"]
    options += ["--worker-extension-cls=tests.integration.seeded.Extension"]
    env = launch.environment(**FORCED)
    env["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    command = "-m", "vllm_overlay", "compare", model, "--tokens=1024", "--json", result
    print(run(sys.executable, *command, "--", *OPTIONS, *options, env=env).stdout)
    found = json.loads(result.read_text())
    for phase in (found, found["prefill"]):
        assert phase["kl_divergence"] < MOST_DIVERGENCE
    assert {"linear-gemv", "step-graphs"} <= found["fast_paths"].keys()
    assert name == "qwen3.6" or "block" in found["fast_paths"]["moe-dispatch"]
