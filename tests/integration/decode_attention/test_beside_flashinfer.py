# SPDX-License-Identifier: Apache-2.0
"""vLLM's builder and layer, as each card has them. FlashInfer's kernels need a GPU."""

import json

import pytest

from tests.integration.decode_attention import beside_flashinfer
from tests.integration.moe_block.loading import HAS_CARD, run_module
from tests.marks import full, needs_patch

pytestmark = needs_patch("decode-attention")


def attend(tmp_path, *card_and_cache, other_gpus="1"):
    file = tmp_path / "out.json"
    arguments = beside_flashinfer.__name__, *map(str, card_and_cache), file
    run_module(*arguments, VLLM_OVERLAY_OTHER_GPUS=other_gpus)
    return json.loads(file.read_text())


@pytest.mark.parametrize(
    ("capability", "cache", "kernel", "query_bytes"),
    [
        (89, "fp8", "native", 2),
        full(80, "auto", "native", 2),
        full(100, "auto", "trtllm-gen", 2),
        full(100, "fp8", "trtllm-gen", 1),
        full(120, "fp8", "xqa", 2),
    ],
)
def test_it_is_fp32s_attention_and_leaves_the_engine_as_it_was(
    tmp_path, capability, cache, kernel, query_bytes
):
    result = attend(tmp_path, capability, cache)
    assert result["limits"] == beside_flashinfer.LIMITS
    assert len(result["kinds"]) == 2 and not any(result["refusals"])
    for kind in result["kinds"]:
        ours, stocks = kind["errors"]
        assert kind["calls"] == 1 and ours < 0.005
        assert kind["served"] == [True, False, False, False]
        assert kind["the layer's scales"] == [None, None] and kind["the pages fit"]
        layout, is_contiguous = kind["layout"]
        assert is_contiguous == layout.endswith("HNC")
        if HAS_CARD:
            assert stocks < 0.1 and kind["caches are equal"]
        else:
            assert kind["stock's kernel"] == kernel
            assert kind["query bytes"] == query_bytes


@pytest.mark.full
@pytest.mark.skipif(HAS_CARD, reason="it is about the absent card")
@pytest.mark.parametrize(
    ("capability", "cache", "other_gpus"), [(90, "auto", "0"), (86, "fp8", "1")]
)
def test_it_serves_only_if_asked_and_with_fp8_only_from_ada(
    tmp_path, capability, cache, other_gpus
):
    assert not attend(tmp_path, capability, cache, other_gpus=other_gpus)["kinds"]
