# SPDX-License-Identifier: Apache-2.0
"""A small seeded model through `vllm.LLM`, compiled and captured, off and on."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, Qwen3MoeForCausalLM

from tests.integration.engine import TEXTS
from tests.sandbox import run
from vllm_overlay.core import launch
from vllm_overlay.harness import models
from vllm_overlay.harness.fp8 import dequantize
from vllm_overlay.harness.random_model import write_model

pytestmark = pytest.mark.gpu
# Stock rounds activations to FP8 and the GEMV does not, so they differ a little.
TOLERANCE = 0.1
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    work = tmp_path_factory.mktemp("llm")
    write_model(work / "model")
    write_model(work / "zeroed", expert_gain=0)
    # Forced, so that the test also runs on a GPU that has no table.
    gemv = {"VLLM_OVERLAY_MOE_BACKEND": "gemv"}
    arms = {
        "stock": ("model", {"VLLM_OVERLAY_DISABLE": "all"}),
        "overlay": ("model", gemv),
        "zeroed": ("zeroed", gemv),
    }

    def start(arm):
        model, variables = arms[arm]
        env = launch.environment(VLLM_CACHE_ROOT=str(work / arm / "cache"), **variables)
        env["PYTHONPATH"] += f"{os.pathsep}{HERE}"
        result = work / f"{arm}.json"
        command = (sys.executable, HERE / "engine.py", work / model, result)
        done = run("timeout", "600", *command, env=env)
        (work / f"{arm}.log").write_text(done.stdout + done.stderr)
        return json.loads(result.read_text()) | {"log": done.stdout + done.stderr}

    with ThreadPoolExecutor() as pool:
        engines = zip(arms, pool.map(start, arms), strict=True)
        return {"fp32": in_fp32(work / "model")} | dict(engines)


def distance(ours, theirs):
    """Relative L2 distance between each step's centred log-probabilities.

    Tests take the median: a near tie in the router can pick another expert.
    """
    ours, theirs = (torch.tensor(run["logprobs"]) for run in (ours, theirs))
    ours, theirs = (rows - rows.mean(1, keepdim=True) for rows in (ours, theirs))
    distances = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    print(f"distance: median {distances.median():.4f}, largest {distances.max():.4f}")
    return distances


def in_fp32(model):
    """The same steps from Transformers on the CPU, with dequantised weights."""
    config = AutoConfig.from_pretrained(model)
    del config.quantization_config
    tensors = load_file(model / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        weight = name.removesuffix("_scale_inv")
        tensors[weight] = dequantize(tensors[weight], tensors.pop(name))
    network = Qwen3MoeForCausalLM.from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, use_kernels=False
    )
    logits = network(torch.tensor(TEXTS)).logits.flatten(0, 1)
    return {"logprobs": logits.log_softmax(1).tolist()}


def test_log_probabilities_match_stock(runs):
    assert 0 < distance(runs["overlay"], runs["stock"]).median() < TOLERANCE


def test_log_probabilities_are_nearer_to_fp32_than_stocks(runs):
    ours, stock = (distance(runs[arm], runs["fp32"]) for arm in ("overlay", "stock"))
    assert ours.median() < min(0.02, stock.median())


def test_zeroed_experts_fail_the_comparison(runs):
    assert distance(runs["zeroed"], runs["stock"]).min() > TOLERANCE


def test_the_gemv_ran_in_every_layer_and_is_registered_for_warm_up(runs):
    calls = runs["overlay"]["gemv_calls"]
    assert len(calls) == models.SMALL["num_hidden_layers"]
    assert all(calls)
    assert "MoEGemv" in runs["overlay"]["warm_ups"]
    assert runs["stock"]["gemv_calls"] == []


def test_the_engine_core_announces_the_same_digest(runs):
    lines = re.findall(r"vllm-overlay \(pid (\d+)\): (.*)", runs["overlay"]["log"])
    core = re.search(r"EngineCore\w* pid=(\d+)", runs["overlay"]["log"])[1]
    assert [pid for pid, _ in lines].count(core) == 1
    assert len({summary for _, summary in lines}) == 1
