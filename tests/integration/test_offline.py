# SPDX-License-Identifier: Apache-2.0
"""On an absent card, nothing reaches for the network, though FlashInfer would."""

import json
import sys

import pytest

from tests.marks import full, needs_block
from tests.sandbox import run
from tests.targets import absent_card_environment
from vllm_overlay.harness import models

# It notes and refuses each look-up or connection that would leave this machine.
GUARDED = """
import runpy, sys
def guard(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        place = arguments[1] if event == "socket.connect" else arguments
        if isinstance(place, tuple) and place[0] not in ("127.0.0.1", "localhost"):
            print("REACHED FOR", place[0], flush=True)
            raise SystemExit(1)
sys.addaudithook(guard)
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""
UNSET = ("VLLM_HAS_FLASHINFER_CUBIN", "FLASHINFER_NO_DOWNLOAD", "HF_HUB_OFFLINE")
SMALL = {"num_hidden_layers": 1, "num_experts": 8, "vocab_size": 320}
# The command, and what it prints once it has chosen FlashInfer's BF16 backend.
COMMANDS = {
    "explain": ("vllm_overlay explain {} --gpu H200", "FlashInfer"),
    "a test's engine": ("tests.integration.absent_card.hopper 90", "FlashInfer"),
}


@needs_block
@pytest.mark.parametrize(
    ("command", "sign"),
    [COMMANDS["explain"], full(*COMMANDS["a test's engine"])],
    ids=COMMANDS,
)
def test_the_default_backend_for_bf16_downloads_nothing(tmp_path, command, sign):
    model = tmp_path / "model"
    models.write_config(model, models.DIMENSIONS["qwen3-30b-bf16"] | SMALL)
    env = absent_card_environment(FLASHINFER_WORKSPACE_BASE=str(tmp_path))
    env = {n: v for n, v in env.items() if n not in UNSET and "proxy" not in n.lower()}
    words = [word.format(model) for word in command.split()]
    request = json.dumps([str(model), {}, {}, "/dev/stderr"])
    done = run(
        sys.executable, "-c", GUARDED, *words, env=env, check=False, input=request
    )
    output = done.stdout + done.stderr
    assert "REACHED FOR" not in output
    assert sign in output
