# SPDX-License-Identifier: Apache-2.0
"""`vllm serve` on Hopper: stock, and the portable path when told of an older GPU."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.sandbox import RELEASE
from vllm_overlay.core import launch
from vllm_overlay.harness.profiling import profiled, profiler_option
from vllm_overlay.harness.server import Server
from vllm_overlay.suites.deepseek_v4 import model
from vllm_overlay.suites.dsv4_portable import pretend, verdict
from vllm_overlay.suites.dsv4_portable.sample import write_checkpoint

pytestmark = pytest.mark.gpu
# The first two cross a context bound as they decode.
PROMPTS, STEPS = (2048 - 12, 131072 - 12, 8192 + 40), 24
SWITCHES = {
    "stock": {"VLLM_OVERLAY_DISABLE": "all"},
    "forced": {"VLLM_OVERLAY_DSV4_PORTABLE": "1"},
}
# The capability that vLLM is told, and the tensors that change sign.
ARMS = {
    "stock": (None, None),
    "forced": (None, None),
    "sm_80": (80, None),
    "sm_89": (89, None),
    "wrong-indexer": (80, "indexer.weights_proj"),
    "wrong-attention": (80, "2.attn.compressor.norm"),
}
OPTIONS = (
    *("--skip-tokenizer-init", "--max-model-len=140000", "--max-num-seqs=2"),
    *("--max-num-batched-tokens=8192", "--max-logprobs=-1", "--kv-cache-dtype=fp8"),
    *("--kv-cache-memory-bytes=1G", "--gpu-memory-utilization=0.02"),
    '--speculative-config={"method": "mtp", "num_speculative_tokens": 2}',
    '--kernel-config={"enable_jit_warmup": false, "enable_flashinfer_autotune": false}',
)
KERNELS = (
    *("portable_compress", "portable_prenorm_gemm", "portable_quantize_queries"),
    *("portable_gather_keys", "portable_score_keys", "portable_widen_keys"),
    *("portable_attend", "indexer_gather_keys", "indexer_reduce_heads"),
    *("indexer_select", "SparseMlaPartial", "marlin::Marlin", "marlin_moe_wna16"),
)
# Each side has its own error from FP32, and independent errors add in quadrature.
TOLERANCE = 2**0.5 * verdict.TOLERANCE


def decode(server, tokens):
    request = {
        "prompt": model.prompt(tokens),
        "max_tokens": STEPS,
        "temperature": 0,
        "allowed_token_ids": [model.FORCED_TOKEN],
        "logprobs": model.VOCABULARY,
        "return_tokens_as_token_ids": True,
    }
    (answer,) = server.post("/v1/completions", request)["choices"]
    names = [f"token_id:{number}" for number in range(model.VOCABULARY)]
    return [[row[name] for name in names] for row in answer["logprobs"]["top_logprobs"]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    work = tmp_path_factory.mktemp("portable")

    def start(arm):
        capability, negate = ARMS[arm]
        write_checkpoint(work / arm, negate=negate)
        variables = pretend.variables(work, capability) if capability else SWITCHES[arm]
        profiler = profiler_option(work / arm / "traces")
        command = ["vllm", "serve", str(work / arm), *OPTIONS, profiler]
        return Server(command, launch.environment(**variables), work / f"{arm}.log")

    def run(arm, server):
        server.wait_until_ready()
        with profiled(server, work / arm / "traces") as trace:
            answers = {tokens: decode(server, tokens) for tokens in PROMPTS}
        kernels = trace.launches()
        (work / f"{arm}.kernels").write_text("\n".join(sorted(kernels)))
        return answers | {"log": server.log.read_text(), "kernels": kernels}

    with ThreadPoolExecutor(len(ARMS)) as pool, ExitStack() as stack:
        sent = {
            arm: pool.submit(run, arm, stack.enter_context(start(arm))) for arm in ARMS
        }
        yield lambda arm, key: sent[arm].result()[key]


def from_stock(runs, arm, tokens):
    distance = model.distance(runs(arm, tokens), runs("stock", tokens))
    print(f"{arm}, {tokens} tokens: distance {distance:.3f}")
    return distance


@pytest.mark.parametrize("tokens", PROMPTS)
@pytest.mark.parametrize("arm", ["forced", "sm_80", "sm_89"])
def test_log_probabilities_match_stock(runs, arm, tokens):
    assert from_stock(runs, arm, tokens) < TOLERANCE


@pytest.mark.parametrize("tokens", PROMPTS[1:])
@pytest.mark.parametrize("arm", ["wrong-indexer", "wrong-attention"])
def test_a_wrong_model_fails_the_comparison(runs, arm, tokens):
    assert from_stock(runs, arm, tokens) > TOLERANCE


@pytest.mark.parametrize("arm", ["sm_80", "sm_89"])
def test_the_portable_path_ran_in_full_graphs(runs, arm):
    linear = "MarlinFP8" if RELEASE == "0.35.0" else "MarlinFp8LinearKernel"
    for line in ("portable path", linear, "MarlinExperts", "CUDA graphs (FULL)"):
        assert line in runs(arm, "log")


@pytest.mark.parametrize("arm", ["sm_80", "sm_89"])
def test_the_profiler_saw_the_portable_kernels_and_no_deep_gemm(runs, arm):
    launched = "\n".join(runs(arm, "kernels"))
    assert [name for name in KERNELS if name not in launched] == []
    assert "deep_gemm" not in launched
    assert "deep_gemm" in "\n".join(runs("stock", "kernels"))


def test_the_owners_verdict_is_a_pass(tmp_path):
    distance = verdict.measure(tmp_path, pretend.variables(tmp_path, 80))
    assert distance < verdict.TOLERANCE
    assert "portable path" in (tmp_path / "portable.log").read_text()
