# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4 through vLLM's CUDA engine, on an Ampere or Ada card that is absent."""

import functools
import importlib.metadata
import json
import sys

import pytest
import triton

from tests.sandbox import run
from tests.targets import absent_card_environment
from vllm_overlay.harness.absent.cards import SHARED_KIB
from vllm_overlay.suites.deepseek_v4 import model
from vllm_overlay.suites.dsv4_portable import verdict
from vllm_overlay.suites.dsv4_portable.sample import write_checkpoint

SERVE = (sys.executable, "-m", "tests.integration.absent_card.serve")
# Right is 0.08 from FP32, a wrong indexer 0.48, and four wrong C128 keys 0.16.
TOLERANCE = 0.11
OURS = {
    *("portable_compress", "portable_quantize_queries", "portable_prenorm_gemm"),
    *("portable_gather_keys", "portable_score_keys", "portable_widen_keys"),
    *("portable_attend", "indexer_gather_keys", "indexer_reduce_heads"),
    *("indexer_select", "SparseMlaPartial", "SparseMlaMerge"),
}
# Each precompiled operator of a run, and what the names of its kernels have.
KERNELS = {
    "_C::fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert": "fusedDeepseekV4QNormRope",
    "_C::gptq_marlin_repack": "gptq_marlin_repack_kernel",
    "_C::marlin_gemm": "marlin6Marlin",
    "_C::rms_norm": "rms_norm_kernel",
    "_C::silu_and_mul_with_clamp": "act_and_mul_kernel",
    "_moe_C::moe_align_block_size": "moe_align_block_size_kernel",
    "_moe_C::moe_sum": "moe_sum_vec_kernel",
    "_moe_C::moe_wna16_marlin_gemm": "marlin_moe_wna166Marlin",
    "_moe_C::topk_softplus_sqrt": "topkGatingSoftplusSqrt",
}


def serve(mode, capability, checkpoint, check=True):
    env = absent_card_environment()
    done = run(*SERVE, mode, capability, checkpoint, env=env, check=check)
    return json.loads(done.stdout.splitlines()[-1]) if check else done


@functools.cache
def compiled_for_sm_80(namespace):
    """The wheel's list of such kernels. They also run on sm_86 and sm_89."""
    name = f"vllm/{namespace}_stable_libtorch.abi3.so"
    library = importlib.metadata.distribution("vllm").locate_file(name)
    cuobjdump = triton.knobs.nvidia.cuobjdump.path
    return run(cuobjdump, "-arch", "sm_80", "-res-usage", library).stdout


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("capability", [80, 86, 89])
def test_every_kernel_of_a_run_has_code_for_the_card(tmp_path, capability):
    write_checkpoint(tmp_path)
    result = serve("build", capability, tmp_path)
    assert set(result["launched"]) >= OURS
    assert set(result["late"]).isdisjoint(OURS)
    assert max(shared for _, shared in result["built"]) <= SHARED_KIB[capability] << 10
    assert set(result["operators"]) - {"_C::weak_ref_tensor"} == set(KERNELS)
    for operator, kernel in KERNELS.items():
        assert kernel in compiled_for_sm_80(operator.partition("::")[0]), operator


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_log_probabilities_match_transformers_and_not_a_wrong_model(tmp_path):
    """Two requests at once, with chunked prefill and MTP drafts."""
    write_checkpoint(tmp_path, quantized=False, index_topk=64)
    answers = serve("compute", 80, tmp_path)

    def distance(length):
        logprobs = answers[str(length)]
        prompt = model.prompt(length, seed=length)
        expected = verdict.reference(tmp_path, prompt, len(logprobs))
        return model.distance(logprobs, expected)

    assert max(distance(600), distance(50)) < TOLERANCE
    for wrong in ("indexer.weights_proj", "2.attn.compressor.norm"):
        write_checkpoint(tmp_path, quantized=False, negate=wrong, index_topk=64)
        assert distance(600) > TOLERANCE


@pytest.mark.full
def test_turing_is_refused_before_weights_load(tmp_path):
    model.write_config(tmp_path)
    done = serve("build", 75, tmp_path, check=False)
    assert "needs compute capability 8.0" in done.stderr.splitlines()[-1]
