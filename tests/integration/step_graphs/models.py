# SPDX-License-Identifier: Apache-2.0
"""Small models of each family that step graphs serve. Each function writes one."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests import v41
from tests.integration import trained
from vllm_overlay.harness import models
from vllm_overlay.harness.random_model import write_tokenizer
from vllm_overlay.suites.deepseek_v4 import model as deepseek_v4
from vllm_overlay.suites.popular.models import MODELS

_SMALL = {"vocab_size": 320, "quantization_config": None, "moe_intermediate_size": 128}
_LLAMA = _SMALL | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "intermediate_size": 128,
    "head_dim": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "eos_token_id": 256,
}
_DRAFTERS = {
    "eagle": {"architectures": ["EagleLlamaForCausalLM"]},
    "eagle3": {"architectures": ["Eagle3LlamaForCausalLM"], "draft_vocab_size": 320},
    "dflash": {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dflash_config": {"mask_token_id": 300, "target_layer_ids": [0, 2]},
    },
}
_DRAFTERS["dspark"] = _DRAFTERS["dflash"] | {"architectures": ["Qwen3DSparkModel"]}
_DRAFTERS["dspark"] |= {
    "markov_rank": 16,
    "mask_token_id": 300,
    "target_layer_ids": [0, 2],
}


def smollm2(directory, seed=0):
    """Trained weights. With another seed, its embedding and LM head are noisy."""
    paths = trained.files_of(trained.SMOLLM2_135M)
    directory.mkdir()
    for path in paths:
        shutil.copy(path, directory)
    if seed:
        tensors = load_file(paths[-1])
        table = tensors["model.embed_tokens.weight"]
        table += 0.03 * torch.randn(table.shape, generator=torch.manual_seed(seed))
        save_file(tensors, directory / "model.safetensors")


def llama(directory, seed=0):
    """One layer, whose attention outweighs the token. A token is a byte."""
    width, vocabulary = _LLAMA["hidden_size"], _LLAMA["vocab_size"]
    models.write_config(directory, _LLAMA)
    write_tokenizer(directory, vocabulary)
    generator, layer = torch.Generator().manual_seed(seed), "model.layers.0"
    matrices = {"model.embed_tokens": vocabulary, "lm_head": vocabulary}
    matrices |= {f"{layer}.self_attn.{x}_proj": width for x in "qkvo"}
    matrices |= {f"{layer}.mlp.{x}_proj": width for x in ("gate", "up", "down")}
    tensors = {
        name: torch.randn(rows, width, generator=generator) * 2 / width**0.5
        for name, rows in matrices.items()
    }
    tensors["lm_head"][256] *= 2  # So that some requests end with it.
    norms = (f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm")
    tensors |= {name: torch.ones(width) for name in (*norms, "model.norm")}
    weights = {f"{name}.weight": each.bfloat16() for name, each in tensors.items()}
    save_file(weights, directory / "model.safetensors")


def llama_with_drafter(directory, method):
    """The drafter is in a folder of that name. Neither has weights."""
    layers = {"eagle3": 8, "dflash": 4, "dspark": 4}.get(method, 1)
    models.write_config(directory, _LLAMA | {"num_hidden_layers": layers})
    models.write_config(directory / "drafter", _LLAMA | _DRAFTERS.get(method, {}))


def v2_lite(directory):
    sizes = {"num_hidden_layers": 2, "n_routed_experts": 8}
    models.write_config(directory, models.DIMENSIONS["v2-lite"] | _SMALL | sizes)


def _qwen3_5():
    sizes = {"num_hidden_layers": 4, "num_experts": 16}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    rope |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    return models.DIMENSIONS["qwen3.5-35b"] | _SMALL | sizes | {"rope_parameters": rope}


def qwen3_5(directory, **changes):
    """With so few tokens, even a random drafter is sometimes right."""
    models.write_config(directory, _qwen3_5() | {"vocab_size": 32} | changes)


def tiny_qwen3_5(directory, vocab_size=32):
    """Dense, and with few enough heads for Triton's interpreter."""
    sizes = {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25},
        "vocab_size": vocab_size,
    }
    models.write_config(directory, _qwen3_5() | sizes | {"num_experts": None})


def qwen3_5_checkpoint(directory, seed=0):
    """The tiny one with weights, which Transformers names."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tiny_qwen3_5(directory, vocab_size=320)
    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained(directory, initializer_range=0.1)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    save_file(model.state_dict(), directory / "model.safetensors")


def qwen3_5_with_vision(directory, **changes):
    """As the checkpoints are published. The runner then embeds, and has M-RoPE."""
    text = models.write_config(directory, _qwen3_5() | changes)
    del text["architectures"]
    _with_vision(directory, text, "Qwen3_5Moe", "qwen3_5_moe")


def qwen3_vl(directory):
    """Its vision tower also feeds the first layer, through a buffer of the model's."""
    rope = _qwen3_5()["rope_parameters"] | {
        "partial_rotary_factor": 1,
        "mrope_section": [24, 20, 20],
    }
    sizes = {
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "num_experts": 8,
        "rope_parameters": rope,
    }
    own = (
        models.DIMENSIONS["qwen3-30b"]
        | _SMALL
        | sizes
        | {"model_type": "qwen3_vl_moe_text"}
    )
    text = models.write_config(directory, own)
    del text["architectures"]
    _with_vision(
        directory, text, "Qwen3VLMoe", "qwen3_vl_moe", deepstack_visual_indexes=[0]
    )


def _with_vision(directory, text, architecture, model_type, **more):
    vision = {"depth": 1, "hidden_size": 128, "num_heads": 2, "intermediate_size": 128}
    marks = ("vision_start", "vision_end", "image", "video")
    whole = {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "model_type": model_type,
        "quantization_config": None,
        "text_config": text,
        "vision_config": vision | more | {"out_hidden_size": text["hidden_size"]},
        **{f"{mark}_token_id": 257 + n for n, mark in enumerate(marks)},
    }
    (directory / "config.json").write_text(json.dumps(whole))
    write_tokenizer(directory, text["vocab_size"])
    names = ("vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer = (directory / "tokenizer.json").read_text()
    for number, name in enumerate(names, 257):
        tokenizer = tokenizer.replace(f"<{number}>", f"<|{name}|>")
    (directory / "tokenizer.json").write_text(tokenizer)
    patches = {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 65536}}
    for file, kind, name in (
        ("preprocessor", "image", "Qwen2VLImageProcessor"),
        ("video_preprocessor", "video", "Qwen3VLVideoProcessor"),
    ):
        settings = patches | {f"{kind}_processor_type": name}
        (directory / f"{file}_config.json").write_text(json.dumps(settings))


def gpt_oss(directory, experts=8):
    """A sliding and a full layer, both with sinks."""
    config = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 2,
        "hidden_size": 2880,
        "intermediate_size": 256,
        "head_dim": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
    }
    models.write_config(directory, _SMALL | config)


def v4(directory):
    """With FP8 experts, whose kernels give the same bits in every run."""
    deepseek_v4.write_config(directory, (0, 4, 128))


def v4_1(directory):
    """With an Engram layer, which looks back at a request's earlier tokens."""
    from transformers import AutoTokenizer

    from vllm.models.deepseek_v41.common.engram import build_compressed_token_map

    directory.mkdir()
    write_tokenizer(directory, deepseek_v4.VOCABULARY)
    _, distinct = build_compressed_token_map(AutoTokenizer.from_pretrained(directory))
    engram = {"layer_ids": [1], "num_embeddings": [4096], "max_ngram_size": 4}
    engram |= {"n_heads": 8, "head_dim": 256, "vocab_size": 64, "pad_token_id": 0}
    engram |= {"compressed_vocab_size": distinct}
    v41.write_config(directory, **{f"engram_{k}": v for k, v in engram.items()})


def sparse_mla(directory, name):
    """`name` is "v3.2" or "glm-5"."""
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "hidden_size": 256}
    sizes |= {"n_routed_experts": 16, "n_group": 1, "topk_group": 1, "q_lora_rank": 128}
    sizes |= {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_nextn_predict_layers": 1,
    }
    directory.mkdir()
    (directory / "config.json").write_text(
        json.dumps(MODELS[name].config | _SMALL | sizes)
    )


def qwen4(directory):
    sizes = {"num_hidden_layers": 4, "num_experts": 16, "ngram_vocab_size_base": 1000}
    models.write_config(directory, models.DIMENSIONS["qwen4-35b"] | _SMALL | sizes)


def nemotron(directory):
    sizes = {
        "num_hidden_layers": 3,
        "hybrid_override_pattern": "M*E",
        "hidden_size": 256,
    }
    sizes |= {
        "mamba_num_heads": 8,
        "n_routed_experts": 8,
        "num_nextn_predict_layers": 1,
    }
    sizes |= {
        "moe_shared_expert_intermediate_size": 256,
        "mtp_hybrid_override_pattern": "*E",
    }
    models.write_config(
        directory, models.DIMENSIONS["nemotron-3-nano"] | _SMALL | sizes
    )


def gemma4(directory, both_ways="vision"):
    """Images would attend in both directions. Its assistant is in `drafter`."""
    sizes = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 128}
    sizes |= {
        "num_experts": 8,
        "sliding_window": 32,
        "use_bidirectional_attention": both_ways,
    }
    sizes |= {"layer_types": ["sliding_attention", "full_attention"]}
    text = models.write_config(
        directory, models.DIMENSIONS["gemma-4-26b"] | _SMALL | sizes
    )
    dense = {
        "enable_moe_block": False,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 0,
    }
    assistant = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "dtype": "bfloat16",
        "backbone_hidden_size": text["hidden_size"],
        "text_config": text | dense,
    }
    (directory / "drafter").mkdir()
    (directory / "drafter" / "config.json").write_text(json.dumps(assistant))


def kimi_k3(directory):
    linear = {"kda_layers": [1], "full_attn_layers": [2], "use_full_rank_gate": True}
    linear |= {"head_dim": 128, "num_heads": 8, "short_conv_kernel_size": 4}
    own = {"architectures": ["KimiLinearForCausalLM"], "model_type": "kimi_linear"}
    own |= {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 128}
    own |= {"num_attention_heads": 16, "num_key_value_heads": 16, "mla_use_nope": True}
    own |= {"kv_lora_rank": 512, "q_lora_rank": 128, "v_head_dim": 128}
    own |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    # With the default of 0, vLLM's activation kernel divides by a width of zero.
    own |= {"num_shared_experts": 1}
    own |= {"num_experts": 8, "num_experts_per_token": 2, "linear_attn_config": linear}
    models.write_config(directory, _SMALL | own)
