# SPDX-License-Identifier: Apache-2.0
"""The models of `bench linear`, cut to four layers, with random weights."""

from pathlib import Path
from typing import Any

from vllm_overlay.harness.models import FP8_ROWS, int4_except
from vllm_overlay.suites.moe_dispatch import block_models

# Qwen3-30B in the formats that no other model here has.
_FORMATS = {
    "qwen3-30b-fp8-channel": FP8_ROWS,
    "qwen3-30b-int4-g32": int4_except(32),
    "qwen3-30b-nvfp4": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": ["lm_head", "*.mlp.gate"],
    },
}
MODELS = (*block_models.MODELS, *_FORMATS)


def published_name(name: str) -> str:
    """Of the model whose dimensions it has."""
    return "qwen3-30b" if name in _FORMATS else name


def write_model(directory: Path, name: str, **changes: Any) -> dict[str, Any]:
    """Return the options that vLLM needs for it."""
    if name in _FORMATS:
        changes["quantization_config"] = _FORMATS[name]
    elif name == "qwen3.5-35b":  # With the published mix of layers.
        changes["full_attention_interval"] = 4
    return block_models.write_model(directory, published_name(name), 4, **changes)
