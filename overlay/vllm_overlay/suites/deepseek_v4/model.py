# SPDX-License-Identifier: Apache-2.0
"""DeepSeek-V4-Flash by its dimensions, with few experts and a small vocabulary."""

import json
import random
from pathlib import Path
from typing import Any

import torch

VOCABULARY = 1024
# Engines that are compared all decode this, so that they see the same text.
FORCED_TOKEN = 7
# Each layer's compression ratio.
FLASH = (0, 0, *(4, 128) * 20, 4)
_CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 4096,
    "max_position_embeddings": 1 << 20,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 8,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "num_hash_layers": 0,
    "expert_dtype": "fp8",
    "topk_method": "noaux_tc",
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}


def write_config(
    directory: Path, ratios: tuple[int, ...] = FLASH, **changes: Any
) -> None:
    # The last ratio is the MTP layer's.
    layers = {"num_hidden_layers": len(ratios), "compress_ratios": [*ratios, 0]}
    directory.mkdir(parents=True, exist_ok=True)
    merged = _CONFIG | layers | changes
    config = {name: value for name, value in merged.items() if value is not None}
    (directory / "config.json").write_text(json.dumps(config, indent=2))


def prompt(tokens: int, seed: int = 0) -> list[int]:
    """A shorter prompt of the same seed is a prefix of a longer one."""
    return random.Random(seed).choices(range(VOCABULARY), k=tokens)


def distance(logprobs: Any, expected: Any) -> float:
    """The median over the steps of the relative error, each row less its mean."""
    a, b = (torch.as_tensor(rows) for rows in (logprobs, expected))
    a, b = (rows - rows.mean(1, keepdim=True) for rows in (a, b))
    return float(((a - b).norm(dim=1) / b.norm(dim=1)).median())
