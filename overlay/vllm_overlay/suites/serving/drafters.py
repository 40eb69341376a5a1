# SPDX-License-Identifier: Apache-2.0
"""The built-in models that speculate, named as MODEL+DRAFTER."""

from pathlib import Path
from typing import Any, NamedTuple

from vllm_overlay.harness import models

# As published EAGLE-3 drafters often have it.
_DRAFT_VOCABULARY = 32000
_DFLASH_LAYERS, _DFLASH_INPUTS = 8, 5
_FROM_THE_TARGET = (
    *("hidden_size", "head_dim", "vocab_size"),
    *("num_attention_heads", "num_key_value_heads"),
)


class Drafter(NamedTuple):
    method: str
    drafts: int
    # Random weights accept no draft, so vLLM is told how many tokens a step gives.
    tokens_a_step: float
    # In MiB, beside the target's: its weights, and the cache of one request.
    memory: tuple[int, int]
    options: tuple[str, ...] = ()

    def speculative_config(
        self, model: str, directory: Path, tuned: bool
    ) -> dict[str, Any]:
        """A drafter that is a model of its own is written to `directory`."""
        config: dict[str, Any] = {
            "method": self.method,
            "num_speculative_tokens": self.drafts,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_length": self.tokens_a_step,
        }
        if self.method == "mtp":
            # vLLM has this only for a drafter that uses the target's head.
            return config | ({"draft_lm_head_quantization": "fp8"} if tuned else {})
        models.write_config(directory, self._dimensions(model))
        return config | {"model": str(directory)}

    def _dimensions(self, model: str) -> dict[str, Any]:
        target = models.full_config(models.DIMENSIONS[model])
        shared = {name: target[name] for name in _FROM_THE_TARGET} | {
            "intermediate_size": 3 * target["hidden_size"],
            "max_position_embeddings": target.get("max_position_embeddings", 1 << 17),
            "quantization_config": None,
            "num_experts_per_tok": None,
        }
        if self.method == "eagle3":
            return shared | {
                "architectures": ["Eagle3LlamaForCausalLM"],
                "model_type": "llama",
                "num_hidden_layers": 1,
                "draft_vocab_size": _DRAFT_VOCABULARY,
            }
        layers = target["num_hidden_layers"]
        stride = (layers - 4) // (_DFLASH_INPUTS - 1)
        return shared | {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "num_hidden_layers": _DFLASH_LAYERS,
            "num_target_layers": layers,
            "block_size": self.drafts + 1,
            "dflash_config": {
                "mask_token_id": target["vocab_size"] - 1,
                "target_layer_ids": [1 + n * stride for n in range(_DFLASH_INPUTS)],
            },
        }


DRAFTERS = {
    "qwen3.5-35b+mtp3": Drafter("mtp", 3, 3.0, (2500, 220)),
    "gpt-oss-20b+eagle3": Drafter(
        "eagle3", 3, 2.5, (2000, 0), ("--kv-cache-dtype=fp8",)
    ),
    "qwen3-30b-int4+eagle3": Drafter("eagle3", 3, 2.5, (1500, 15)),
    "qwen3-30b-int4+dflash15": Drafter("dflash", 15, 4.0, (3000, 85)),
    "v4-flash+mtp2": Drafter("mtp", 2, 2.2, (2500, 30)),
}
