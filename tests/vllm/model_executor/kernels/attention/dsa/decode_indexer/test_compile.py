# SPDX-License-Identifier: Apache-2.0
"""The kernels build for each supported GPU, and never in the middle of a request."""

import json
import os
import sys

import pytest

from tests.marks import full
from tests.sandbox import ROOT, run
from tests.targets import build_kernels
from vllm_overlay.harness.absent.cards import SHARED_KIB
from vllm_overlay.harness.gpu import gpu_name


@pytest.mark.parametrize(
    ("capability", "heads", "top_k"),
    [
        full(80, 64, 512),
        full(86, 64, 512),
        full(86, 32, 2048),
        full(89, 64, 512),
        full(90, 64, 512),
        full(90, 64, 1024),
        (90, 32, 2048),
    ],
)
def test_the_warm_up_builds_all_that_requests_launch(capability, heads, top_k):
    output = build_kernels(__file__, capability, heads, top_k)
    result = json.loads(output[-1])
    names = {"score", "top_k"}
    if capability < 90:
        names = {"score_pages", "select", "gather_keys", "reduce_heads"}
    assert {name.removeprefix("indexer_") for name in result["shared"]} == names
    assert set(result["launched"]) == set(result["shared"])
    assert max(result["shared"].values()) <= SHARED_KIB[capability] << 10
    assert result["late"] == []


@pytest.mark.skipif(bool(gpu_name()), reason="needs a machine with no GPU")
def test_the_layer_imports_where_vllm_has_no_triton():
    env = dict(os.environ, PYTHONPATH=str(ROOT / "overlay"), VLLM_TARGET_DEVICE="cpu")
    # vLLM does without Triton if no driver is active, unless the GPUs are hidden.
    del env["TRITON_INTERPRET"], env["CUDA_VISIBLE_DEVICES"]
    code = (
        "import vllm.triton_utils as utils; assert not utils.HAS_TRITON;"
        "from vllm.model_executor.layers.sparse_attn_indexer import hooks;"
        "print(hooks.LayerInfo().route(hooks.Size(1, 1, 4096, 512)).name)"
    )
    assert run(sys.executable, "-c", code, env=env).stdout.split()[-1] == "upstream"
