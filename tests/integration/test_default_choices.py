# SPDX-License-Identifier: Apache-2.0
"""vLLM picks its own backends for an absent card, and each fast path is still taken.

Elsewhere, tests name the backend. These notice when a release renames or reorders them.
They also hold `explain` to what the engine does.
"""

import json
import re
import sys

import pytest

from tests import v41
from tests.integration.step_graphs.models import llama_with_drafter
from tests.marks import full, is_offered, needs_block, needs_patch
from tests.sandbox import run
from tests.targets import absent_card_environment, own_files
from tests.targets import serve_absent as serve
from vllm_overlay.harness import models
from vllm_overlay.harness.random_model import write_model
from vllm_overlay.suites.deepseek_v4 import model as dsv4
from vllm_overlay.suites.dsv4_portable.sample import write_checkpoint
from vllm_overlay.suites.linear_gemv import models as linear_models
from vllm_overlay.suites.popular.models import MODELS

ONE_LAYER = {
    "vocab_size": 320,
    "num_hidden_layers": 1,
    "full_attention_interval": 1,
    "first_k_dense_replace": 0,
    "quantization_config": models.DIMENSIONS["qwen3-30b"]["quantization_config"],
}
STEP_GRAPHS = "Step graphs: inputs and sampling of up to 2 requests"
REQUIRE = "VLLM_OVERLAY_REQUIRE"
NO_BLOCK = {"VLLM_OVERLAY_MOE_CALIBRATE": "0"}
CALIBRATE = """
import os, sys
from tests.integration.absent_card import hopper
hopper.install(100)
from vllm_overlay.commands import cli
from vllm_overlay.suites.moe_dispatch import calibrate
calibrate.require_gpu = lambda: "Absent sm_100"
calibrate._measure = lambda _, experts: sys.exit(f"measures against {experts.__name__}")
for options in ([], ["--moe-backend", "triton"]):
    assert cli.main(["calibrate", "--shape", "128,768,2048,8", *options]) == 0
"""


def assert_explain_agrees(result, model, variables, *words, gpu="H200"):
    """It gives the engine's states, in lines that the engine has logged."""
    options = ("--max-num-seqs=2", "-cc.cudagraph_mode=FULL_DECODE_ONLY", *words)
    command = ("-m", "vllm_overlay", "explain", model, "--gpu", gpu, "--json")
    env = absent_card_environment(**own_files(model) | variables)
    found = json.loads(run(sys.executable, *command, "--", *options, env=env).stdout)
    patches = {each["name"]: each for each in found["patches"]}
    states = {name: patches[name]["active"] for name in result["active"]}
    assert states == result["active"]
    for name in result["active"]:
        for line in patches[name]["reason"].splitlines():
            if patches[name]["active"] and "needs vLLM" not in line:
                assert line.removesuffix(".") in result["log"]
    for kind in found["moe"]:
        assert kind["backend"] in result["log"]


@pytest.mark.parametrize(
    ("name", "variables", "options", "shared"),
    [
        ("qwen3.5-35b", {}, {}, True),
        full("v2-lite", {"VLLM_USE_DEEP_GEMM": "1"}, {}, True),
        full("v2-lite", {}, {}, True),
        full("qwen3-30b", {}, {}, False),
        full("qwen3-30b", {}, {"moe_backend": "triton"}, False),
    ],
)
def test_decode_graphs_hold_the_gemv(tmp_path, name, variables, options, shared):
    models.write_config(tmp_path, models.DIMENSIONS[name] | ONE_LAYER)
    result = serve(
        tmp_path, variables | NO_BLOCK | {REQUIRE: "moe-dispatch"}, **options
    )
    assert re.search(r"\n.*  moe-dispatch +on ", result["log"])
    assert re.search(r"\n.*  dsv4-indexer +off ", result["log"])
    # The routed experts at one token and at two, and the shared expert at one.
    assert result["captured"]["moe_gemv_down"] == 2 + shared
    assert "fused_moe_kernel" not in result["captured"]
    assert ("GEMV for the shared expert" in result["log"]) == shared
    assert (STEP_GRAPHS in result["log"]) == is_offered("step-graphs")
    # Of a prefill and a decode, the metrics count the decode, which is only a replay.
    assert result["steps"]["moe-dispatch"] == 1
    assert result["moe calls from Python"] == 0


@pytest.mark.parametrize(
    ("changes", "options", "words", "off"),
    [
        full({}, {}, [], set()),
        full({}, {"enforce_eager": True}, ["--enforce-eager"], {"step-graphs"}),
        full({"num_experts": 16}, {}, [], {"moe-dispatch"}),
        full(
            {"sliding_window": 128, "use_sliding_window": True, "max_window_layers": 0},
            {},
            [],
            {"step-graphs"},
        ),
    ],
)
def test_explain_agrees_with_the_engine(tmp_path, changes, options, words, off):
    models.write_config(tmp_path, models.SMALL | changes)
    result = serve(tmp_path, NO_BLOCK, **options)
    assert_explain_agrees(result, tmp_path, NO_BLOCK, *words)
    for name in {"moe-dispatch", "step-graphs"} & set(result["active"]):
        assert result["active"][name] == (name not in off)


def test_a_required_path_that_does_not_run_stops_the_engine(tmp_path):
    uncalibrated = {"num_hidden_layers": 1, "num_experts": 16}
    models.write_config(tmp_path, models.SMALL | uncalibrated)
    with pytest.raises(
        AssertionError, match=r"does not run:\n.*off\n.* not calibrated"
    ):
        serve(tmp_path, NO_BLOCK | {REQUIRE: "moe-dispatch"})


@pytest.fixture(scope="module")
def deepseek_v4(tmp_path_factory):
    """Its directory, and what its engine did."""
    dsv4.write_config(
        model := tmp_path_factory.mktemp("v4"), (4,), moe_intermediate_size=256
    )
    names = "dsv4-indexer", "context-buckets", "topk-mapper-bounds", "decode-mhc"
    required = {REQUIRE: ",".join(filter(is_offered, names))}
    return model, serve(model, required, max_model_len=4096)


def test_deepseek_v4_gets_the_fused_indexer_and_a_short_graph(deepseek_v4):
    model, result = deepseek_v4
    assert "Decode indexer: fused" in result["log"]
    assert result["bounds"] == [0, 2048]
    assert (STEP_GRAPHS in result["log"]) == is_offered("step-graphs")
    for kernel in ("indexer_top_k", "fill_short_context_topk_indices"):
        assert result["captured"][kernel] == 2
    # The decode replays the short graph, which skips the indexer.
    steps = result["steps"]
    assert (steps["context-buckets"], steps["dsv4-indexer"]) == (1, 0)
    assert_explain_agrees(result, model, {}, "--max-model-len=4096")


@pytest.mark.full
def test_v41_gets_a_short_graph_and_its_first_indexer_is_fused(tmp_path):
    v41.write_config(tmp_path)
    variables = {
        "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        REQUIRE: "dsv4-indexer,context-buckets",
    }
    options = {"max_model_len": 8192, "language_model_only": True}
    result = serve(tmp_path, variables, least_keys=1024, **options)
    assert "Decode indexer: fused, because calibration found it" in result["log"]
    assert result["bounds"] == [0, 512, 4096]
    # For one request and for two: all three skip, and later the first one is fused.
    assert result["captured"]["fill_short_context_topk_indices"] == 2 * 3
    assert result["captured"]["indexer_score"] == 2
    assert result["steps"]["context-buckets"] == 1


@pytest.mark.full
@pytest.mark.parametrize("name", ["glm-5", "v3.2"])
def test_a_first_start_gives_each_context_its_indexer(tmp_path, name):
    dense = {"first_k_dense_replace": 1, "intermediate_size": 256, "hidden_size": 1024}
    models.write_config(tmp_path, MODELS[name].config | ONE_LAYER | dense)
    variables = {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    required = {REQUIRE: "dsv4-indexer,context-buckets"}
    result = serve(tmp_path, variables | required, max_model_len=8192, least_keys=4096)
    assert "Decode indexer: fused, because calibration found it" in result["log"]
    assert result["bounds"] == [0, 2048, 4096]
    # For one request and for two: no indexer, then stock's, then the fused route.
    for kernel in ("fill_all_keys", "stock_scores", "indexer_score"):
        assert result["captured"][kernel] == 2
    assert result["steps"]["context-buckets"] == 1
    # explain does not count the graphs that a calibration adds.
    del result["active"]["context-buckets"]
    assert_explain_agrees(result, tmp_path, variables, "--max-model-len=8192")


@needs_patch("linear-gemv")
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen3-30b", "fp8-block"),
        full("qwen3-30b-bf16", "bf16"),
        full("qwen3-30b-int4", "int4"),
    ],
)
def test_decode_graphs_hold_the_linear_gemv_where_it_wins(tmp_path, name, format):
    cut = {"vocab_size": 320, "num_hidden_layers": 1, "num_experts": 8}
    models.write_config(tmp_path, models.DIMENSIONS[name] | cut)
    variables = {"VLLM_OVERLAY_LINEAR_GEMV": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
    variables[REQUIRE] = "linear-gemv,decode-attention"
    result = serve(tmp_path, variables, moe_backend="triton")
    for shape in ("N=5120 K=2048", "N=2048 K=4096"):
        assert f"Linear GEMV for {format} {shape}: M=1." in result["log"]
    # Attention's two projections, in the graph for one request and not in that for two.
    # The block does not read Triton's INT4, so there the router is a third.
    assert result["captured"]["linear_gemv"] == 2 + (format == "int4")
    assert result["steps"]["linear-gemv"] == 1
    for kernel in ("write", "attend", "combine"):
        assert result["captured"][f"decode_attention_{kernel}"] == 2
    assert result["steps"]["decode-attention"] == 1


@needs_patch("draft-head")
@pytest.mark.parametrize(
    ("method", "cache", "heads"),
    [
        ("eagle3", "fp8", 3),
        full("eagle", "auto", 3),
        full("dflash", "auto", 0),
        full("draft_model", "auto", 3),
    ],
)
def test_a_drafter_and_its_verification_get_the_kernels(tmp_path, method, cache, heads):
    """Each wins for one request. DFlash's head has three tokens even then."""
    llama_with_drafter(model := tmp_path / "model", method)
    drafter = {
        "method": method,
        "model": str(model / "drafter"),
        "num_speculative_tokens": 3,
    }
    variables = {"VLLM_OVERLAY_LINEAR_GEMV": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
    # FlashAttention 4 needs the card.
    options = {"kv_cache_dtype": cache, "attention_config": {"flash_attn_version": 3}}
    result = serve(model, variables, speculative_config=drafter, **options)
    assert "4 queries: up to 1 requests" in result["log"]
    assert result["steps"]["decode-attention"] >= 1
    assert "a 4-bit shortlist for up to 1 tokens" in result["log"]
    assert result["captured"].get("draft_head_rescore", 0) == heads
    if method == "eagle3":  # Only its first projection has this shape.
        assert "Linear GEMV for bf16 N=384 K=256: M=1." in result["log"]


@pytest.mark.full
@needs_patch("linear-gemv")
@pytest.mark.parametrize(
    ("name", "format", "backend"),
    [
        ("qwen3-30b-fp8-channel", "fp8-channel", "auto"),
        ("qwen3-30b-int4-g32", "int4", "marlin"),
    ],
)
def test_decode_graphs_hold_the_linear_gemv_for_other_kernels(
    tmp_path, name, format, backend
):
    dense = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    dense |= {"num_experts": None, "num_experts_per_tok": None}
    linear_models.write_model(tmp_path, name, num_hidden_layers=1, **dense)
    variables = {"VLLM_CACHE_ROOT": str(tmp_path), REQUIRE: "linear-gemv"}
    result = serve(tmp_path, variables, linear_backend=backend)
    for shape in ("N=5120 K=2048", "N=2048 K=4096", "N=12288 K=2048", "N=2048 K=6144"):
        assert f"Linear GEMV for {format} {shape}: M=1." in result["log"]
    assert result["captured"]["linear_gemv"] == 4
    assert result["steps"]["linear-gemv"] == 1
    assert_explain_agrees(result, tmp_path, variables, f"--linear-backend={backend}")


@needs_patch("decode-mhc")
def test_deepseek_v4s_graphs_hold_its_own_projections_and_the_mhc(deepseek_v4):
    _, result = deepseek_v4
    assert "GEMV for fp8-block N=8192 K=4096 in 8 groups: M=1." in result["log"]
    # For one request: Q and KV, Q's second half, two compressors, the indexer's head
    # weights and the output's two. The graph for long contexts adds the indexer's Q.
    assert result["captured"]["linear_gemv"] == 7 + 8
    # A first layer has no sublayer before its attention.
    assert result["captured"]["mhc_collapse"] == 4
    assert result["steps"]["decode-mhc"] == 1


def test_a_reload_frees_nothing_that_the_gemvs_graphs_point_at(tmp_path):
    write_model(tmp_path, shared=256)
    result = serve(tmp_path, NO_BLOCK)
    assert result["captured"]["moe_gemv_down"] == 6
    assert result["kept"] and result["freed"] == []


@needs_block
def test_a_first_start_calibrates_and_captures_the_block_where_it_wins(tmp_path):
    write_model(tmp_path, shared=256)
    result = serve(tmp_path, {REQUIRE: "moe-dispatch"}, winning=[2, 4, 16])
    assert "top-k=8: fused block from M=2 to M=4." in result["log"]
    # In each of two layers: the block at two tokens, and both GEMVs at one.
    assert result["captured"]["moe_block_down"] == 2
    assert result["captured"]["moe_gemv_down"] == 4
    assert result["kept"] and result["freed"] == []
    (saved,) = tmp_path.glob("cache/overlay/moe-dispatch-*.json")
    speedups = json.loads(saved.read_text())["speedups"]
    assert [m for m, (each,) in speedups.items() if each > 1] == ["2", "4", "16"]


@pytest.mark.full
def test_a_reload_frees_nothing_that_the_portable_graphs_point_at(tmp_path):
    write_checkpoint(tmp_path)
    result = serve(tmp_path, capability=80, max_model_len=4096)
    assert {"portable_compress", "indexer_select"} <= set(result["captured"])
    assert_explain_agrees(result, tmp_path, {}, "--max-model-len=4096", gpu="A100")
    assert result["kept"] and result["freed"] == []


@pytest.mark.full
def test_calibrating_on_blackwell_gains_nothing_unless_triton_is_asked_for(tmp_path):
    env = absent_card_environment(VLLM_OVERLAY_MOE_TABLES=str(tmp_path))
    done = run(sys.executable, "-c", CALIBRATE, env=env, check=False)
    assert done.stdout.count("nothing to gain, because vLLM chose") == 1, done.stderr
    assert "measures against TritonExperts" in done.stderr
    assert list(tmp_path.iterdir()) == []
