# SPDX-License-Identifier: Apache-2.0
"""`scripts/serve.sh` with no arguments."""

import sys

import pytest

from tests.sandbox import PATCHES, ROOT, run
from vllm_overlay.commands.quickstart import MODEL_NAME
from vllm_overlay.core import launch
from vllm_overlay.harness.server import Server


@pytest.mark.skipif(sys.prefix != str(ROOT / ".venv"), reason="run scripts/test.sh")
@pytest.mark.full
def test_without_a_gpu_it_says_so_and_checks_every_patch(tmp_path):
    env = launch.environment(CUDA_VISIBLE_DEVICES="")
    output = run(ROOT / "scripts/serve.sh", env=env, cwd=tmp_path).stdout
    assert "No GPU found" in output
    assert output.splitlines()[-1].startswith("PASS: ")
    rows = [line for line in output.splitlines() if line.startswith("|")][2:]
    assert {row.split()[1] for row in rows} == {patch.name for patch in PATCHES}
    (needs_a_gpu,) = (row for row in rows if "| ok" not in row)
    assert "on the GPU" in needs_a_gpu and "| skipped" in needs_a_gpu


@pytest.mark.gpu
def test_with_a_gpu_it_serves_the_bundled_model(tmp_path):
    command = [sys.executable, "-m", "vllm_overlay.commands.quickstart"]
    env = launch.environment(VLLM_OVERLAY_CACHE=str(tmp_path / "cache"))
    with Server(command, env, tmp_path / "quickstart.log") as server:
        server.wait_until_ready()
        request = {
            "model": MODEL_NAME,
            "messages": [{"role": "user", "content": "Hello"}],
            "max_tokens": 8,
            "ignore_eos": True,
        }
        answer = server.post("/v1/chat/completions", request)
    assert answer["usage"]["completion_tokens"] == 8
    assert "MoE dispatch for E=256 N=128 K=2048 top-k=8" in server.log.read_text()
