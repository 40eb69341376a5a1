# SPDX-License-Identifier: Apache-2.0
"""`/metrics` of a real server. `test_default_choices.py` counts a MoE model's steps."""

import json
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.parser import text_string_to_metric_families

from tests.integration.step_graphs import models
from tests.integration.step_graphs.test_exact import CASES
from tests.marks import full, is_offered
from tests.targets import absent_card_environment
from vllm.overlay import metrics
from vllm_overlay.core.merge import current_merge
from vllm_overlay.harness.server import Server

NAME = 'a "model"\\'
TOKENS = 5


def scrape(server):
    families = text_string_to_metric_families(server.get("/metrics"))
    samples = [each for family in families for each in family.samples]
    ours = [each for each in samples if each.name.startswith("vllm:overlay_")]
    assert all(each.labels.pop("model_name") == NAME for each in ours)
    assert all(each.labels.pop("engine") == "0" for each in ours)
    return {key(each): each.value for each in ours}


def key(sample):
    labels = (value for _, value in sorted(sample.labels.items()))
    return sample.name.removeprefix("vllm:overlay_"), *labels


@pytest.mark.parametrize("more", [[], full(["--no-async-scheduling"])])
def test_a_server_exports_its_patches_its_paths_and_their_steps(tmp_path, more):
    models.llama(tmp_path)
    options = [f"--{n}={json.dumps(v)}" for n, v in CASES["cpu"].options.items()]
    command = [sys.executable, "-m", "tests.integration.absent_card.server", "serve"]
    command += [str(tmp_path), f"--served-model-name={NAME}", *options, *more]
    env = absent_card_environment(GLOO_SOCKET_IFNAME="lo")
    with Server(command, env, tmp_path / "overlay.log") as server:
        server.wait_until_ready()
        idle = scrape(server)
        request = {"prompt": [1, 2, 3], "max_tokens": TOKENS, "ignore_eos": True}
        server.post("/v1/completions", request | {"temperature": 0})
        busy = scrape(server)

    merge = current_merge()
    assert idle["info", merge.digest, ",".join(merge.names("applied"))] == 1
    assert idle["fast_path_active", "moe-dispatch", "0"] == 0
    assert (idle["steps_total",], busy["steps_total",]) == (0, TOKENS)
    assert busy["fast_path_steps_total", "moe-dispatch"] == 0
    if is_offered("step-graphs"):
        assert idle["fast_path_active", "step-graphs", "0"] == 1
        assert idle["fast_path_steps_total", "step-graphs"] == 0
        # The first token comes from the prefill.
        assert busy["fast_path_steps_total", "step-graphs"] == TOKENS - 1


def test_patches_that_were_left_out_are_exported(monkeypatch):
    left_out = {"moe-dispatch": "conflicting", "linear-gemv": "blocked"}
    monkeypatch.setattr(metrics, "read_manifest", lambda: {"left_out": left_out})
    registry = CollectorRegistry()
    logger = SimpleNamespace(
        per_engine_labelvalues={0: ["model", "0"]},
        _gauge_cls=partial(Gauge, registry=registry),
        _counter_cls=partial(Counter, registry=registry),
    )
    metrics.OverlayMetrics(logger).publish_states()
    for patch, state in left_out.items():
        labels = {"model_name": "model", "engine": "0", "patch": patch, "state": state}
        assert registry.get_sample_value("vllm:overlay_patch_left_out", labels) == 1
