# SPDX-License-Identifier: Apache-2.0
"""Configurations of block-FP8 Qwen3-MoE models that need no download."""

import json
from pathlib import Path
from typing import Any

_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
_COMMON = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "head_dim": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "quantization_config": _FP8,
}

# Published models, by their dimensions alone.
DIMENSIONS: dict[str, dict[str, Any]] = {
    "qwen3-30b": {
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "moe_intermediate_size": 768,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
    },
}

# Two layers whose experts have the smallest calibrated shape. A token is a byte.
SMALL: dict[str, Any] = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "num_experts": 256,
    "moe_intermediate_size": 128,
    "vocab_size": 320,
    "eos_token_id": 256,
    "max_position_embeddings": 2048,
    # Only the experts are FP8, which spares the start the dense FP8 kernels' JIT.
    "quantization_config": _FP8
    | {
        "modules_to_not_convert": [
            f"model.layers.{layer}.{module}"
            for layer in range(2)
            for module in ("mlp.gate", *(f"self_attn.{x}_proj" for x in "qkvo"))
        ]
    },
}


def write_config(directory: Path, dimensions: dict[str, Any]) -> dict[str, Any]:
    config = _COMMON | dimensions
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return config
