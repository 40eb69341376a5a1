# SPDX-License-Identifier: Apache-2.0
"""Whole requests against a real `vllm serve` and its KV cache, on the absent card."""

import json
import re
import socket
import sys
from dataclasses import replace

import pytest

from tests.integration.step_graphs import models
from tests.integration.step_graphs.test_exact import CASES
from tests.targets import absent_card_environment
from vllm_overlay.commands import cli
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness import results
from vllm_overlay.harness.server import Server
from vllm_overlay.suites.serving import arms, whole_requests
from vllm_overlay.suites.serving.traffic import Traffic
from vllm_overlay.suites.serving.workloads import Lengths, Request

SERVER = [sys.executable, "-m", "tests.integration.absent_card.server"]
SETTINGS = {n: v for n, v in CASES["cpu"].options.items() if n != "max_model_len"}
OPTIONS = [f"--{name}={json.dumps(value)}" for name, value in SETTINGS.items()]
# Blocks have 16 tokens, and vLLM never takes the last of a prompt from the cache.
AGENT = Lengths("agent", 32, 3, 48)
TRAFFIC = Traffic(AGENT.requests(4, 256), AGENT.prefix(256), {}, 2, None)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models.llama(work := tmp_path_factory.mktemp("model"))
    command = [*SERVER, "serve", str(work), "--max-model-len=128", *OPTIONS]
    env = absent_card_environment(GLOO_SOCKET_IFNAME="lo", VLLM_LOGGING_LEVEL="INFO")
    with Server([*command, "--enable-log-requests"], env, work / "log") as running:
        running.wait_until_ready()
        yield running


def test_each_round_finds_the_prefix_cached_and_nothing_else(server):
    for _ in range(2):
        assert TRAFFIC.send(server)["cached_share"] == 48 / 80


def test_users_or_a_rate_set_the_load(server):
    def in_flight(**load):  # Little's law.
        figures = replace(TRAFFIC, **load).send(server)
        assert 0 < figures["first_token_us"] < figures["request_us"]
        return figures["requests_per_second"] * figures["request_us"] / 1e6

    assert 0.8 < in_flight(users=1) <= 1 < in_flight(users=2) <= 2
    one = replace(TRAFFIC, requests=TRAFFIC.requests[:1], users=None, rate=0.3)
    assert one.send(server)["requests_per_second"] < 0.3


@pytest.mark.parametrize("prompt", ["Hello", [{"role": "user", "content": "Hello"}]])
def test_a_users_own_prompts_go_with_their_sampling_to_no_proxy(
    server, monkeypatch, prompt
):
    logged = len(server.log.read_text())
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "http_proxy", f"http://127.0.0.1:{refusing.getsockname()[1]}"
        )
        monkeypatch.setenv("no_proxy", "")
        sampling = {"temperature": 0.7, "top_p": 0.8}
        figures = Traffic([Request(prompt, 3)], [], sampling, 1, None).send(server)
    assert figures["between_tokens_p99_us"] >= figures["between_tokens_us"] > 0
    assert re.search("temperature=0.7,.* top_p=0.8,", server.log.read_text()[logged:])


def test_a_refused_request_fails_the_round_with_the_servers_reason(server):
    requests = [*TRAFFIC.requests[:1], Request([1] * 200, 3)]
    with pytest.raises(
        OverlayError, match=r"answered .* with .*maximum context length"
    ):
        replace(TRAFFIC, requests=requests).send(server)


@pytest.mark.full
def test_three_arms_are_timed_and_a_run_resumes(tmp_path, monkeypatch, capsys):
    started = []

    def start(command, environment, log):
        stock = environment.get("VLLM_OVERLAY_DISABLE") == "all"
        started.append((log.stem, stock, "--seed=3" in command))
        own = {n: v for n, v in environment.items() if n.startswith("VLLM_OVERLAY_")}
        env = absent_card_environment(GLOO_SOCKET_IFNAME="lo", **own)
        return Server([*SERVER, *command[1:]], env, log)

    monkeypatch.setattr(arms, "Server", start)
    monkeypatch.setattr(whole_requests, "require_gpu", lambda: "GPU")
    monkeypatch.setattr(whole_requests, "free_memory", lambda: 0)
    models.llama(model := tmp_path / "model")
    path = tmp_path / "rows.json"
    command = ["bench", "serve", str(model), f"--json={path}", "--tuned=--seed=3"]
    command += ["--cached-tokens=48", "--input-tokens=16", "--output-tokens=3"]
    command += ["--users=1,2", "--requests=2", "--rounds=2", "--", *OPTIONS]
    assert cli.main(command) == 0
    first = capsys.readouterr().out
    rows = results.load(path)
    workload = "48 cached, 16 in, 3 out"
    assert [(row.area, row.case) for row in rows] == [
        ("requests", {"model": str(model), "workload": workload, "users": users})
        for users in (1, 2)
    ]
    for row in rows:
        for arm, us in (("stock", row.stock_us), ("overlay", row.overlay_us)):
            assert us == pytest.approx(sum(row.details[arm]["rounds_us"]) / 2, abs=1)
        assert row.details["tuned"]["request_us"] > 0
    assert first.count("| 75% ") == 6

    assert cli.main(command) == 0
    assert first.endswith(capsys.readouterr().out)
    assert started == [
        ("stock", True, False),
        ("overlay", False, False),
        ("tuned", True, True),
    ]
