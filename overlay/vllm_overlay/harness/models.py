# SPDX-License-Identifier: Apache-2.0
"""Configurations of models that need no download."""

import json
from pathlib import Path
from typing import Any

FP8 = {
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
    "quantization_config": FP8,
}


def fp8_except(layers: int, *modules: str) -> dict[str, Any]:
    names = [f"model.layers.{n}.{module}" for n in range(layers) for module in modules]
    return FP8 | {"modules_to_not_convert": names}


def _compressed(layout: str, group: dict[str, Any], *ignore: str) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "ignore": ["lm_head", "re:.*mlp.gate$", *ignore],
        "config_groups": {"linear": {"targets": ["Linear"]} | group},
    }


def int4_except(group_size: int, *ignore: str) -> dict[str, Any]:
    weights = {"num_bits": 4, "strategy": "group", "group_size": group_size}
    return _compressed("pack-quantized", {"weights": weights}, *ignore)


_E4M3 = {"num_bits": 8, "type": "float"}
FP8_ROWS = _compressed(
    "float-quantized",
    {
        "weights": _E4M3 | {"strategy": "channel"},
        "input_activations": _E4M3 | {"strategy": "token", "dynamic": True},
    },
)

_SMALL_PROJECTIONS = "linear_attn.in_proj_a", "linear_attn.in_proj_b"

# Published models, by their dimensions alone. Routers stay in BF16.
DIMENSIONS: dict[str, dict[str, Any]] = {
    "qwen3-30b": {
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "moe_intermediate_size": 768,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "quantization_config": fp8_except(48, "mlp.gate"),
    },
    # The language model, without the vision tower.
    "qwen3.5-35b": {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "mtp_num_hidden_layers": 1,
        "full_attention_interval": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "mamba_ssm_dtype": "float32",
        "num_experts": 256,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "quantization_config": fp8_except(40, *_SMALL_PROJECTIONS),
    },
    "v2-lite": {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "num_hidden_layers": 27,
        "first_k_dense_replace": 1,
        "intermediate_size": 10944,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "moe_intermediate_size": 1408,
        "vocab_size": 102400,
        "max_position_embeddings": 163840,
        # The dense first layer is no whole number of blocks wide.
        "quantization_config": fp8_except(
            1, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
        ),
    },
}

DIMENSIONS |= {
    "qwen3-30b-int4": DIMENSIONS["qwen3-30b"]
    | {"quantization_config": int4_except(128)},
    "qwen3-30b-bf16": DIMENSIONS["qwen3-30b"] | {"quantization_config": None},
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "head_dim": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "vocab_size": 201088,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    # Dense, and the language model alone.
    "qwen3.6-27b": DIMENSIONS["qwen3.5-35b"]
    | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "num_experts": None,
        "num_experts_per_tok": None,
        "quantization_config": fp8_except(64, *_SMALL_PROJECTIONS),
    },
    # A stand-in: Transformers' defaults, with Qwen3.5-35B's experts.
    "qwen4-35b": DIMENSIONS["qwen3.5-35b"]
    | {
        "architectures": ["Qwen4ExpForCausalLM"],
        "model_type": "qwen4_exp_text",
        "num_mtp_layers": 1,
        "mtp_layer_types": ["indexed_attention"],
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [2],
        "number_of_conv_states": 3,
        "ngram_vocab_size_base": 200000,
        "eos_token_id": 0,
    },
    # The language model alone.
    "gemma-4-26b": {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "num_hidden_layers": 30,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "hidden_size_per_layer_input": 0,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
        "vocab_size": 262144,
        "quantization_config": None,
    },
    "nemotron-3-nano": {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME",
        "num_hidden_layers": 52,
        "hidden_size": 2688,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
        "vocab_size": 131072,
        "max_position_embeddings": 262144,
        "quantization_config": None,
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
    "quantization_config": fp8_except(
        2, "mlp.gate", *(f"self_attn.{x}_proj" for x in "qkvo")
    ),
}


def expert_shape(name: str) -> tuple[int, ...]:
    """A benchmarked model's number of experts, N, K and top-k. A dense one has none."""
    if name == "v4-flash":
        return 256, 2048, 4096, 6
    own = full_config(DIMENSIONS[name])
    if "num_experts_per_tok" not in own:
        return ()
    counts = ("num_experts", "n_routed_experts", "num_local_experts")
    return (
        next(own[each] for each in counts if each in own),
        own.get("moe_intermediate_size", own["intermediate_size"]),
        own["hidden_size"],
        own["num_experts_per_tok"],
    )


def full_config(dimensions: dict[str, Any]) -> dict[str, Any]:
    """A quantisation or a number of experts that is None is left out."""
    config = _COMMON | dimensions
    for name in ("quantization_config", "num_experts", "num_experts_per_tok"):
        if config.get(name) is None:
            config.pop(name, None)
    return config


def write_config(directory: Path, dimensions: dict[str, Any]) -> dict[str, Any]:
    config = full_config(dimensions)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return config
