# SPDX-License-Identifier: Apache-2.0
"""A trained MoE model passes `compare` in each format, and serves a request."""

import json
import re
import sys

import pytest

from tests.integration import granite, trained
from tests.marks import needs_block
from tests.sandbox import run
from vllm_overlay.core import launch
from vllm_overlay.harness.server import Server
from vllm_overlay.suites.dsv4_portable import pretend

pytestmark = [pytest.mark.gpu, pytest.mark.full, needs_block]
OPTIONS = (
    *("--gpu-memory-utilization=0.02", "--kv-cache-memory-bytes=256M"),
    "--max-num-seqs=2",
    '--kernel-config={"enable_jit_warmup":false,"enable_flashinfer_autotune":false}',
)
# Or timings would choose which kernels are compared.
FORCED = {"VLLM_OVERLAY_LINEAR_GEMV": "always", "VLLM_OVERLAY_MOE_BACKEND": "block"}
PATHS = ("moe-dispatch", "step-graphs", "linear-gemv", "decode-attention")


@pytest.mark.parametrize(
    ("format", "capability"),
    [*((each, None) for each in granite.FORMATS), ("int4", 80), ("bf16", 89)],
)
def test_perplexity_is_stocks(tmp_path, format, capability):
    """Told of an older GPU, vLLM takes Marlin and FlashAttention 2."""
    granite.write(tmp_path, format)
    result = tmp_path / "result.json"
    # The default for BF16 downloads headers when it starts.
    backend = ["--moe-backend=triton"] if format == "bf16" else []
    command = "-m", "vllm_overlay", "compare", tmp_path, "--json", result
    env = launch.environment(**FORCED)
    if capability:
        # In 4096 tokens, Marlin's own rounding moves stock's perplexity by 0.4%.
        command += ("--tokens=8192",)
        env |= pretend.variables(tmp_path, capability) | {
            "VLLM_OVERLAY_OTHER_GPUS": "1"
        }
    done = run(sys.executable, *command, "--", *OPTIONS, *backend, env=env, check=False)
    print(format, done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(result.read_text())
    assert found["stock_perplexity"] < 30  # The checkpoint was loaded as it should be.
    assert "block" in found["fast_paths"]["moe-dispatch"]
    assert {"linear-gemv", "decode-attention"} <= found["fast_paths"].keys()


def test_fused_norms_keep_it_too(tmp_path):
    """Granite scales before it adds. SmolLM2 gets all, in vLLM's Mistral code."""
    for file in trained.files_of(trained.SMOLLM2_135M):
        (tmp_path / file.name).symlink_to(file)
    result = tmp_path / "result.json"
    command = (
        "-m",
        "vllm_overlay",
        "compare",
        tmp_path,
        "--json",
        result,
        "--tokens=2048",
    )
    mistral = '--hf-overrides={"architectures":["MistralForCausalLM"]}'
    env = launch.environment(**FORCED)
    print(run(sys.executable, *command, "--", *OPTIONS, mistral, env=env).stdout)
    found = json.loads(result.read_text())
    assert found["stock_perplexity"] < 30
    assert {"norm", "rope", "cache write in rope"} <= set(
        found["fast_paths"]["step-fusions"]
    )


def test_a_server_answers_a_question_with_every_fast_path(tmp_path):
    granite.write(tmp_path, "bf16")
    command = ["vllm", "serve", str(tmp_path), "--moe-backend=triton", *OPTIONS]
    env = launch.environment(**FORCED, VLLM_OVERLAY_REQUIRE=",".join(PATHS))
    question = {"role": "user", "content": "What is the capital of France?"}
    with Server([*command, "--max-model-len=512"], env, tmp_path / "log") as server:
        server.wait_until_ready()
        for sampling in ({"temperature": 0}, {"temperature": 0.3, "top_p": 0.9}):
            request = {"messages": [question], "max_tokens": 40} | sampling
            (choice,) = server.post("/v1/chat/completions", request)["choices"]
            print(choice["message"]["content"])
            assert "Paris" in choice["message"]["content"]
        metrics = server.get("/metrics")
    for path in PATHS:
        assert re.search(rf'fast_path_steps_total{{.*path="{path}"}} [1-9]', metrics)
