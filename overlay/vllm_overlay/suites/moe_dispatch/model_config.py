# SPDX-License-Identifier: Apache-2.0
"""Guess a model's MoE shape from its `config.json`, where vLLM cannot build it."""

from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.model_files import read_config

_BLOCK = 128
_FIELDS = {
    "experts": (
        "num_experts",
        "n_routed_experts",
        "num_local_experts",
        "moe_num_experts",
    ),
    "intermediate": ("moe_intermediate_size", "intermediate_size"),
    "hidden": ("hidden_size",),
    "top_k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "top_k_experts",
        "moe_topk",
    ),
}
_ASK_VLLM = "Start `vllm serve` with the overlay, and run the command that it logs."


def model_shape(model: str, tensor_parallel_size: int) -> tuple[int, int, int, int]:
    """Experts, N, K and top-k. MODEL is a directory, a file or a name on the Hub."""
    config = read_config(model)
    outer = config.get("thinker_config") or config
    text = config | (outer.get("text_config") or {})
    experts, intermediate, hidden, top_k = (
        _field(text, names, model) for names in _FIELDS.values()
    )
    if reason := _why_not_block_fp8(text):
        raise OverlayError(
            f"{model} has nothing to calibrate: {reason}. The GEMV is for experts in "
            f"block-{_BLOCK} FP8."
        )
    if intermediate % (tensor_parallel_size * _BLOCK):
        raise OverlayError(
            f"{model}'s experts of size {intermediate} do not split into whole blocks "
            f"of {_BLOCK} over {tensor_parallel_size} ranks. {_ASK_VLLM}"
        )
    return experts, intermediate // tensor_parallel_size, hidden, top_k


def _field(config: dict[str, Any], names: tuple[str, ...], model: str) -> int:
    for name in names:
        if type(value := config.get(name)) is int and value > 0:
            return value
    raise OverlayError(
        f"{model}'s config gives no {names[0]}, so it is not a MoE model, or not one "
        f"that this knows. {_ASK_VLLM}"
    )


def _why_not_block_fp8(config: dict[str, Any]) -> str | None:
    quantization = config.get("quantization_config")
    if not isinstance(quantization, dict):
        return "it is not quantised"
    # DeepSeek-V4 calls itself FP8 either way, and has MXFP4 experts by default.
    default = "fp4" if config.get("model_type") == "deepseek_v4" else "fp8"
    if (dtype := config.get("expert_dtype", default)) != "fp8":
        return f"its experts are {dtype}"
    method = quantization.get("quant_method")
    if method == "compressed-tensors":
        groups = (quantization.get("config_groups") or {}).values()
        weights = [group.get("weights") or {} for group in groups]
        blocks = [w.get("block_structure") for w in weights if w.get("type") == "float"]
    elif method == "fp8":
        blocks = [quantization.get("weight_block_size")]
    else:
        return f"it is quantised with {method}"
    return None if [_BLOCK, _BLOCK] in blocks else "its scales have another layout"
