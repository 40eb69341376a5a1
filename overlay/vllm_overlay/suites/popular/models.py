# SPDX-License-Identifier: Apache-2.0
"""Published models by their dimensions and formats alone, each with its usual -tp.

What is left out has the default of the model's class in Transformers.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from vllm_overlay.harness import models
from vllm_overlay.harness.models import DIMENSIONS, FP8, FP8_ROWS


class Model(NamedTuple):
    title: str
    ranks: int
    config: dict[str, Any]


def _named(architecture: str, model_type: str, **more: Any) -> dict[str, Any]:
    names = {"architectures": [f"{architecture}ForCausalLM"], "model_type": model_type}
    return names | {"dtype": "bfloat16"} | more


def _sized(layers: int, hidden: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def _qwen(name: str, *sizes: int, **changes: Any) -> dict[str, Any]:
    config = models.full_config(DIMENSIONS[name]) | _sized(*sizes) | changes
    return config | {"quantization_config": _fp8(config["num_hidden_layers"])}


def _fp8(layers: int) -> dict[str, Any]:
    small = ("mlp.gate", "mlp.shared_expert_gate", "linear_attn.in_proj_ba")
    return models.fp8_except(
        layers, *small, "linear_attn.in_proj_a", "linear_attn.in_proj_b"
    )


_INT4_EXPERTS = models.int4_except(
    32,
    *("re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj"),
)
_V3 = _named(
    *("DeepseekV3", "deepseek_v3"),
    scoring_func="sigmoid",
    topk_method="noaux_tc",
    max_position_embeddings=163840,
    quantization_config=FP8,
)
_V32 = _V3 | _named("DeepseekV32", "deepseek_v32")
_V32 |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_GLM5 = _named("GlmMoeDsa", "glm_moe_dsa", quantization_config=FP8)
_GLM5 |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_K2 = _V3 | _sized(61, 7168, 64, 64)
_K2 |= {
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "vocab_size": 163840,
}
_GLM = _named("Glm4Moe", "glm4_moe", head_dim=128, quantization_config=FP8_ROWS)


def _benchmarked(name: str, **changes: Any) -> dict[str, Any]:
    return models.full_config(DIMENSIONS[name] | changes)


MODELS = {
    "qwen3-30b": Model("Qwen3-30B-A3B, FP8", 1, _benchmarked("qwen3-30b")),
    "qwen3-30b-bf16": Model("Qwen3-30B-A3B", 1, _benchmarked("qwen3-30b-bf16")),
    "qwen3-30b-int4": Model("Qwen3-30B-A3B, INT4", 1, _benchmarked("qwen3-30b-int4")),
    "qwen3-235b": Model(
        "Qwen3-235B-A22B, FP8",
        4,
        _qwen("qwen3-30b", 94, 4096, 64, 4, moe_intermediate_size=1536),
    ),
    "qwen3-coder-480b": Model(
        "Qwen3-Coder-480B, FP8",
        4,
        _qwen(
            "qwen3-30b", 62, 6144, 96, 8, num_experts=160, moe_intermediate_size=2560
        ),
    ),
    "qwen3-next-80b": Model(
        "Qwen3-Next-80B, FP8",
        1,
        _named("Qwen3Next", "qwen3_next", quantization_config=_fp8(48)),
    ),
    "qwen3.5-35b": Model("Qwen3.5-35B-A3B, FP8", 1, _benchmarked("qwen3.5-35b")),
    "qwen3.5-397b": Model(
        "Qwen3.5-397B-A17B, FP8",
        8,
        _qwen(
            *("qwen3.5-35b", 60, 4096, 32, 2),
            linear_num_value_heads=64,
            num_experts=512,
            num_experts_per_tok=10,
            moe_intermediate_size=1024,
            shared_expert_intermediate_size=1024,
        ),
    ),
    "qwen3.6-27b": Model("Qwen3.6-27B, FP8", 1, _benchmarked("qwen3.6-27b")),
    "qwen4-35b": Model("Qwen4, a stand-in, FP8", 1, _benchmarked("qwen4-35b")),
    "gemma-4-26b": Model("Gemma-4-26B-A4B, text", 1, _benchmarked("gemma-4-26b")),
    "nemotron-3-nano": Model("Nemotron-3-Nano", 1, _benchmarked("nemotron-3-nano")),
    "gpt-oss-20b": Model("gpt-oss-20b", 1, _benchmarked("gpt-oss-20b")),
    "gpt-oss-120b": Model(
        "gpt-oss-120b",
        1,
        _benchmarked("gpt-oss-20b", num_hidden_layers=36, num_local_experts=128),
    ),
    "v2-lite": Model("DeepSeek-V2-Lite, FP8", 1, _benchmarked("v2-lite")),
    "v3": Model("DeepSeek-V3 and R1", 8, _V3),
    "v3.2": Model("DeepSeek-V3.2", 8, _V32),
    "v4-flash": Model("DeepSeek-V4-Flash", 4, {}),
    "kimi-k2": Model("Kimi-K2", 8, _K2),
    "kimi-k2-thinking": Model(
        "Kimi-K2-Thinking", 8, _K2 | {"quantization_config": _INT4_EXPERTS}
    ),
    "glm-4.5-air": Model("GLM-4.5-Air, FP8", 2, _GLM),
    "glm-5": Model("GLM-5, FP8", 8, _GLM5),
    "minimax-m2": Model(
        "MiniMax-M2",
        4,
        _named(
            *("MiniMaxM2", "minimax_m2"),
            scoring_func="sigmoid",
            use_routing_bias=True,
            rotary_dim=64,
            quantization_config=FP8,
        ),
    ),
    "mixtral-8x7b": Model("Mixtral-8x7B", 1, _named("Mixtral", "mixtral")),
    "llama-4-scout": Model("Llama-4-Scout, text", 4, _named("Llama4", "llama4_text")),
    "llama-3.1-8b": Model(
        "Llama-3.1-8B",
        1,
        _named("Llama", "llama", intermediate_size=14336, vocab_size=128256)
        | _sized(32, 4096, 32, 8),
    ),
}


def write_config(directory: Path, name: str) -> None:
    if name == "v4-flash":
        from vllm_overlay.suites.deepseek_v4 import model

        released = {
            "n_routed_experts": 256,
            "expert_dtype": "fp4",
            "vocab_size": 129280,
        }
        model.write_config(directory, model.FLASH, **released)
        return
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(MODELS[name].config))
