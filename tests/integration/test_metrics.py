# SPDX-License-Identifier: Apache-2.0
"""`/metrics` of a real server. `test_default_choices.py` counts a MoE model's steps."""

import json
import re
import socket
import sys
from functools import partial
from types import SimpleNamespace
from urllib.request import urlopen

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.parser import text_string_to_metric_families

from tests.integration.step_graphs import models
from tests.integration.step_graphs.test_exact import CASES
from tests.marks import full, is_offered
from tests.targets import absent_card_environment
from vllm.config import VllmConfig
from vllm.overlay import exporter, metrics, series
from vllm_overlay.core.merge import current_merge
from vllm_overlay.harness.server import Server, free_port

NAME = 'a "model"\\'
TOKENS = 5


def scrape(port):
    with urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
        families = text_string_to_metric_families(answer.read().decode())
    samples = [each for family in families for each in family.samples]
    ours = [
        each for each in samples if re.match("vllm:overlay_(?!.*_created)", each.name)
    ]
    assert all(each.labels.pop("model_name") == NAME for each in ours)
    assert all(each.labels.pop("engine") == "0" for each in ours)
    return {key(each): each.value for each in ours}


def key(sample):
    labels = (value for _, value in sorted(sample.labels.items()))
    return sample.name.removeprefix("vllm:overlay_"), *labels


@pytest.mark.parametrize(
    ("more", "is_rust"),
    [([], False), full(["--no-async-scheduling"], False), full([], True)],
)
def test_a_server_exports_its_patches_its_paths_and_their_steps(
    tmp_path, more, is_rust
):
    models.llama(tmp_path)
    options = [f"--{n}={json.dumps(v)}" for n, v in CASES["cpu"].options.items()]
    command = [sys.executable, "-m", "tests.integration.absent_card.server", "serve"]
    command += [str(tmp_path), f"--served-model-name={NAME}", *options, *more]
    env = absent_card_environment(GLOO_SOCKET_IFNAME="lo")
    env[exporter.VARIABLE] = f"127.0.0.1:{(port := free_port())}"
    env["VLLM_USE_RUST_FRONTEND"] = str(int(is_rust))
    with Server(command, env, tmp_path / "overlay.log") as server:
        server.wait_until_ready()
        idle = scrape(port)
        assert is_rust or scrape(server.port) == idle
        request = {"prompt": [1, 2, 3], "max_tokens": TOKENS, "ignore_eos": True}
        server.post("/v1/completions", request | {"temperature": 0})
        busy = scrape(port)
        assert is_rust or scrape(server.port) == busy
        assert ("vllm:overlay_" in server.get("/metrics")) != is_rust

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
    monkeypatch.setattr(series, "read_manifest", lambda: {"left_out": left_out})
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


def start_exporter(monkeypatch, address, local_rank=None, counts_steps=True):
    monkeypatch.setenv(exporter.VARIABLE, address)
    config = VllmConfig()
    config.model_config = SimpleNamespace(served_model_name=NAME)
    config.parallel_config.data_parallel_rank_local = local_rank
    exporter.start_exporter(config, counts_steps)


@pytest.mark.parametrize(
    "address", ["9400", ":9400", "127.0.0.1", "127.0.0.1:99999", "127.0.0.1:80/metrics"]
)
def test_a_wrong_address_is_refused(monkeypatch, address):
    with pytest.raises(ValueError, match="Give it a host and a port"):
        start_exporter(monkeypatch, address)


def test_a_port_in_use_is_refused_and_the_next_engine_takes_the_next(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ValueError, match=f"port {port}: .* in use"):
            start_exporter(monkeypatch, f" 127.0.0.1:{port - 1} ", local_rank=1)


def test_steps_that_are_not_counted_are_not_exported(monkeypatch):
    start_exporter(
        monkeypatch, f"127.0.0.1:{(port := free_port())}", counts_steps=False
    )
    names = {name for name, *_ in scrape(port)}
    assert "info" in names and "steps_total" not in names
