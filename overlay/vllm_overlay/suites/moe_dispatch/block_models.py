# SPDX-License-Identifier: Apache-2.0
"""The models of `bench moe-block`, cut to a few layers, with random weights."""

from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.install import Install
from vllm_overlay.core.series import version_order
from vllm_overlay.harness import models

MODELS = (
    *("qwen3-30b", "qwen3.5-35b", "gpt-oss-20b"),
    *("qwen3-30b-int4", "v4-flash", "qwen3-30b-bf16"),
)
_SINCE = "0.36.0"


def has_block() -> bool:
    """Whether the patch for the installed release calls the fused block."""
    return version_order(Install.find().version()) >= version_order(_SINCE)


def require_block() -> None:
    if not has_block():
        raise OverlayError(f"the fused MoE block needs vLLM {_SINCE} or later.")


def write_model(
    directory: Path, name: str, layers: int = 4, **changes: Any
) -> dict[str, Any]:
    """Return the options that vLLM needs for it."""
    if name == "v4-flash":
        from vllm_overlay.suites.deepseek_v4 import model as deepseek_v4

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
