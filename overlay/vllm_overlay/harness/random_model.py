# SPDX-License-Identifier: Apache-2.0
"""Write a small seeded checkpoint in which the experts shape the output.

vLLM's dummy weights are so small that a broken MoE kernel barely moves the logits.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from vllm_overlay.harness import models
from vllm_overlay.harness.fp8 import random_weight

# Makes each layer's experts add about as much to a token as its embedding holds.
EXPERT_GAIN = 4.0


def write_model(
    directory: Path, expert_gain: float = EXPERT_GAIN, seed: int = 0, shared: int = 0
) -> None:
    """`shared` is the width of a shared expert in each layer, if there is to be one."""
    widths = {"shared_expert_intermediate_size": shared} if shared else {}
    config = models.write_config(directory, models.SMALL | widths)
    generator = torch.Generator().manual_seed(seed)
    hidden, head = config["hidden_size"], config["head_dim"]
    inner, vocabulary = config["moe_intermediate_size"], config["vocab_size"]
    queries = config["num_attention_heads"] * head
    keys = config["num_key_value_heads"] * head
    tensors: dict[str, torch.Tensor] = {}

    def dense(name: str, rows: int, columns: int, gain: float = 1.0) -> None:
        values = torch.randn(rows, columns, generator=generator) * gain / columns**0.5
        tensors[f"{name}.weight"] = values.bfloat16()

    def norm(name: str, size: int) -> None:
        tensors[f"{name}.weight"] = torch.ones(size, dtype=torch.bfloat16)

    def fp8(name: str, rows: int, columns: int, gain: float = 1.0) -> None:
        weight, scale = random_weight((rows, columns), generator, gain)
        tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"] = weight, scale

    dense("model.embed_tokens", vocabulary, hidden, gain=hidden**0.5)
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        norm(f"{layer}.input_layernorm", hidden)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            dense(f"{layer}.self_attn.{name}_proj", rows, hidden)
        norm(f"{layer}.self_attn.q_norm", head)
        norm(f"{layer}.self_attn.k_norm", head)
        dense(f"{layer}.self_attn.o_proj", hidden, queries)
        norm(f"{layer}.post_attention_layernorm", hidden)
        dense(f"{layer}.mlp.gate", config["num_experts"], hidden, gain=2.0)
        for expert in range(config["num_experts"]):
            prefix = f"{layer}.mlp.experts.{expert}"
            fp8(f"{prefix}.gate_proj", inner, hidden)
            fp8(f"{prefix}.up_proj", inner, hidden)
            fp8(f"{prefix}.down_proj", hidden, inner, expert_gain)
        if shared:
            fp8(f"{layer}.mlp.shared_expert.gate_proj", shared, hidden)
            fp8(f"{layer}.mlp.shared_expert.up_proj", shared, hidden)
            fp8(f"{layer}.mlp.shared_expert.down_proj", hidden, shared, expert_gain)
            dense(f"{layer}.mlp.shared_expert_gate", 1, hidden)
    norm("model.norm", hidden)
    dense("lm_head", vocabulary, hidden)
    save_file(tensors, directory / "model.safetensors")
    write_tokenizer(directory, vocabulary)


def write_tokenizer(directory: Path, size: int) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    spare = (f"<{n}>" for n in range(len(alphabet) + 1, size))
    tokenizer.add_special_tokens(["<end>", *spare])
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<end>",
        "chat_template": "{% for m in messages %}{{ m.content }}\n{% endfor %}",
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
