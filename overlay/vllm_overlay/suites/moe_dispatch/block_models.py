# SPDX-License-Identifier: Apache-2.0
"""The models of `bench moe-block`, cut to a few layers, with random weights."""

from pathlib import Path
from typing import Any

from vllm_overlay.harness import models
from vllm_overlay.suites.deepseek_v4 import model as deepseek_v4

MODELS = (
    *("qwen3-30b", "qwen3.5-35b", "gpt-oss-20b"),
    *("qwen3-30b-int4", "v4-flash", "qwen3-30b-bf16"),
)


def write_model(
    directory: Path, name: str, layers: int = 4, **changes: Any
) -> dict[str, Any]:
    """Return the options that vLLM needs for it."""
    if name == "v4-flash":
        released = {"n_routed_experts": 256, "expert_dtype": "fp4"}
        deepseek_v4.write_config(directory, (0,) * layers, **released | changes)
        return {"kv_cache_dtype": "fp8"}
    cut = {
        "num_hidden_layers": layers,
        "vocab_size": 1024,
        "full_attention_interval": 1,
    }
    models.write_config(directory, models.DIMENSIONS[name] | cut | changes)
    return {}
