# SPDX-License-Identifier: Apache-2.0
import json

import pytest

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness import models
from vllm_overlay.suites.moe_dispatch.model_config import model_shape

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
DEEPSEEK = FP8 | {
    "model_type": "deepseek_v4",
    "expert_dtype": "fp8",
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "intermediate_size": 18432,
    "hidden_size": 4096,
    "num_experts_per_tok": 6,
}


@pytest.fixture
def shape(tmp_path):
    def of(config, ranks=1, encoding="utf-8"):
        text = json.dumps(config, indent=1).replace("\n", " \r\n")
        (tmp_path / "config.json").write_bytes(text.encode(encoding))
        return model_shape(str(tmp_path), ranks)

    return of


def test_reads_a_directory_or_a_file(tmp_path):
    models.write_config(tmp_path, models.DIMENSIONS["qwen3-30b"])
    assert model_shape(str(tmp_path), 1) == (128, 768, 2048, 8)
    assert model_shape(str(tmp_path / "config.json"), 2) == (128, 384, 2048, 8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_splits_the_experts_over_the_ranks(shape, encoding):
    assert shape(DEEPSEEK, 8, encoding) == (256, 256, 4096, 6)


def test_reads_the_text_part_of_a_multimodal_model(shape):
    text = {key: value for key, value in DEEPSEEK.items() if key not in FP8}
    assert shape(FP8 | {"hidden_size": 1, "text_config": text}) == (256, 2048, 4096, 6)
    assert shape(FP8 | {"thinker_config": {"text_config": text}}) == (
        256,
        2048,
        4096,
        6,
    )


def test_reads_compressed_tensors(shape):
    groups = {"a": {"weights": {"type": "float", "block_structure": [128, 128]}}}
    method = {"quant_method": "compressed-tensors", "config_groups": groups}
    assert shape(DEEPSEEK | {"quantization_config": method}) == (256, 2048, 4096, 6)


@pytest.mark.parametrize(
    ("config", "ranks", "expected"),
    [
        (DEEPSEEK, 3, "do not split into whole blocks"),
        (DEEPSEEK | {"n_routed_experts": None}, 1, "not a MoE model"),
        (DEEPSEEK | {"expert_dtype": "fp4"}, 1, "its experts are fp4"),
        ({k: v for k, v in DEEPSEEK.items() if k != "expert_dtype"}, 1, "are fp4"),
        (DEEPSEEK | {"quantization_config": None}, 1, "not quantised"),
        (DEEPSEEK | {"quantization_config": {"quant_method": "awq"}}, 1, "with awq"),
        (DEEPSEEK | {"quantization_config": {"quant_method": "fp8"}}, 1, "layout"),
        ([], 1, "not a model's config"),
    ],
)
def test_says_why_a_model_cannot_be_calibrated(shape, config, ranks, expected):
    with pytest.raises(OverlayError, match=expected):
        shape(config, ranks)


def test_a_model_that_is_nowhere():
    with pytest.raises(OverlayError, match="is not a path here"):
        model_shape("nobody/nothing", 1)
