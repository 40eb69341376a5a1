# SPDX-License-Identifier: Apache-2.0
"""A small model for each format, backend and router."""

from dataclasses import dataclass, field, replace

from vllm_overlay.harness import models
from vllm_overlay.suites.moe_dispatch.block_models import write_model

SMALL = {"hidden_size": 256, "moe_intermediate_size": 128, "intermediate_size": 128}
QWEN = SMALL | {"num_experts": 12, "num_experts_per_tok": 3}
WITH_SHARED = QWEN | {"shared_expert_intermediate_size": 256}
DEEPSEEK = SMALL | {"n_routed_experts": 16, "first_k_dense_replace": 0}
GROUPED = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 4,
    "topk_group": 2,
}
NEMOTRON = SMALL | {"hybrid_override_pattern": "E", "n_routed_experts": 16}
NEMOTRON |= {"moe_intermediate_size": 192, "moe_shared_expert_intermediate_size": 320}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
NVFP4 |= {"ignore": ["lm_head", "*gate", "*self_attn*"]}
FP8_TENSORS = NVFP4 | {"quant_algo": "FP8"}
FP8 = models.DIMENSIONS["qwen3-30b"]["quantization_config"]
NOT_QUANTIZED = ["lm_head", "re:.*gate$", "re:.*self_attn.*"]


def compressed(format, weights, activations=None):
    group = {
        "targets": ["Linear"],
        "weights": weights,
        "input_activations": activations,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "ignore": NOT_QUANTIZED,
        "config_groups": {"linear": group},
    }


def quantized(dimensions, config):
    return dimensions | {"quantization_config": config}


@dataclass(frozen=True)
class Case:
    model: str
    changes: dict
    format: str
    # vLLM's choice on a Hopper card, and the parts that the kernels take besides.
    backend: str
    parts: str = "gate top-k"
    options: dict = field(default_factory=dict)
    # Whether INT4 weights stay above -8, which Humming then stores in another way.
    is_narrow: bool = False

    @property
    def has_stock(self):
        """FlashInfer would have to download or build its kernels."""
        return not self.backend.startswith("FlashInfer")

    def write(self, directory):
        return write_model(directory, self.model, 1, **self.changes) | self.options


E4M3 = {"num_bits": 8, "type": "float"}
E2M1 = {"num_bits": 4, "type": "float"}
HUMMING = "HummingIndexedExperts"
CASES = {
    "fp8-block": Case(
        "qwen3.5-35b",
        WITH_SHARED,
        "fp8-block",
        "TritonExperts",
        "gate top-k shared shared-gate",
    ),
    "fp8-block-64": Case(
        "qwen3-30b",
        quantized(
            QWEN | {"moe_intermediate_size": 192}, FP8 | {"weight_block_size": [64, 64]}
        ),
        "fp8-block",
        "TritonExperts",
        options={"dtype": "float16"},
    ),
    "fp8-channel": Case(
        "qwen3-30b",
        quantized(
            WITH_SHARED,
            compressed(
                "float-quantized",
                E4M3 | {"strategy": "channel"},
                E4M3 | {"strategy": "token", "dynamic": True},
            ),
        ),
        "fp8-channel",
        "TritonOrCutlassExperts",
        "gate top-k shared shared-gate",
    ),
    "fp8-flashinfer": Case(
        "qwen3-30b",
        QWEN,
        "fp8-block",
        "FlashInferExperts",
        options={"moe_backend": "flashinfer_cutlass"},
    ),
    "fp8-tensor": Case(
        "qwen3-30b",
        quantized(QWEN, FP8_TENSORS),
        "fp8-channel",
        "FlashInferExperts",
    ),
    "bf16": Case("qwen3-30b-bf16", QWEN, "bf16", "FlashInferCuteDSLSm90Experts"),
    "fp16": Case(
        "v2-lite",
        quantized(DEEPSEEK, None),
        "bf16",
        "TritonExperts",
        "gate top-k shared",
        {"dtype": "float16", "moe_backend": "triton"},
    ),
    "grouped": Case(
        "v2-lite",
        quantized(DEEPSEEK | GROUPED, FP8),
        "fp8-block",
        "TritonExperts",
        "gate top-k shared",
    ),
    "gpt-oss": Case(
        "gpt-oss-20b",
        {"hidden_size": 320, "intermediate_size": 192, "num_local_experts": 8},
        "mxfp4",
        "OAITritonMxfp4ExpertsMonolithic",
        "top-k",
    ),
    "gpt-oss-humming": Case(
        "gpt-oss-20b",
        {"hidden_size": 320, "intermediate_size": 192, "num_local_experts": 8},
        "mxfp4",
        HUMMING,
        "top-k",
        {"moe_backend": "humming"},
    ),
    "v4": Case(
        "v4-flash",
        SMALL | {"n_routed_experts": 16, "swiglu_limit": 0.5},
        "mxfp4",
        HUMMING,
        "gate top-k shared",
    ),
    "v4-hash": Case(
        "v4-flash",
        SMALL | {"n_routed_experts": 16, "num_hash_layers": 1},
        "mxfp4",
        HUMMING,
        "gate top-k shared",
    ),
    "int4": Case(
        "qwen3-30b",
        quantized(
            QWEN,
            compressed(
                "pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}
            ),
        ),
        "int4",
        HUMMING,
    ),
    # Machete has the shared expert, which is GPTQ's here and AWQ's below.
    "gptq-shared": Case(
        "qwen3-30b",
        quantized(
            WITH_SHARED,
            {"quant_method": "gptq", "bits": 4, "group_size": 128}
            | {"sym": True, "desc_act": False}
            | {"dynamic": {"-:.*self_attn.*": {}, "-:.*gate$": {}}},
        ),
        "int4",
        HUMMING,
        "gate top-k shared shared-gate",
    ),
    "awq-shared": Case(
        "qwen3-30b",
        quantized(
            WITH_SHARED,
            {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
            | {"modules_to_not_convert": ["mlp.gate", "expert_gate", "self_attn"]},
        ),
        "int4",
        HUMMING,
        "gate top-k shared shared-gate",
    ),
    # Machete takes no groups of 32, so Humming has this shared expert.
    "int4-shared": Case(
        "qwen3-30b",
        quantized(
            WITH_SHARED | {"shared_expert_intermediate_size": 192},
            compressed(
                "pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}
            ),
        ),
        "int4",
        HUMMING,
        "gate top-k shared shared-gate",
    ),
    "gptq": Case(
        "qwen3-30b",
        quantized(
            QWEN,
            {"quant_method": "gptq", "bits": 4, "group_size": 128}
            | {"sym": True, "desc_act": False}
            | {"dynamic": {"-:.*self_attn.*": {}, "-:.*mlp.gate$": {}}},
        ),
        "int4",
        HUMMING,
        is_narrow=True,
    ),
    "awq": Case(
        "qwen3-30b",
        quantized(
            QWEN,
            {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}
            | {"modules_to_not_convert": ["mlp.gate", "self_attn"]},
        ),
        "int4",
        HUMMING,
        options={"dtype": "float16"},
    ),
    "nvfp4": Case("qwen3-30b", quantized(QWEN, NVFP4), "nvfp4", HUMMING),
    "auto-round": Case(
        "qwen3-30b",
        quantized(
            WITH_SHARED,
            {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True}
            | {"packing_format": "auto_round:auto_gptq"}
            | {
                "extra_config": {".*gate$": {"bits": 16}, ".*self_attn.*": {"bits": 16}}
            },
        ),
        "int4",
        HUMMING,
        "gate top-k shared shared-gate",
    ),
    # A router of this shape has a linear method of the model's own.
    "qwen4": Case(
        "qwen4-35b",
        SMALL
        | {"hidden_size": 2048, "num_experts": 64, "moe_intermediate_size": 128}
        | {"ple_layer_ids": []},
        "fp8-block",
        "TritonExperts",
    ),
    # GELU, and a router of the model's own.
    "gemma-4": Case(
        "gemma-4-26b",
        SMALL | {"num_experts": 12, "layer_types": ["full_attention"]},
        "bf16",
        "FlashInferCuteDSLSm90Experts",
        "",
    ),
    # Squared ReLU, and no gate projection.
    "nemotron": Case(
        "nemotron-3-nano",
        NEMOTRON,
        "bf16",
        "FlashInferCuteDSLSm90Experts",
        "top-k shared",
    ),
    "nemotron-nvfp4": Case(
        "nemotron-3-nano", quantized(NEMOTRON, NVFP4), "nvfp4", HUMMING, "top-k shared"
    ),
    # The experts see a narrower input, and the plan outgrows shared memory.
    "latent": Case(
        "nemotron-3-nano",
        quantized(
            NEMOTRON
            | {"moe_latent_size": 128, "moe_intermediate_size": 128}
            | {"n_routed_experts": 512, "num_experts_per_tok": 22},
            FP8_TENSORS,
        ),
        "fp8-channel",
        "FlashInferExperts",
        "top-k",
    ),
}


def on_marlin(name, options=(), backend="MarlinExperts", **changes):
    case = CASES[name]
    return replace(
        case,
        changes=case.changes | changes,
        backend=backend,
        options=case.options | {"moe_backend": "marlin"} | dict(options),
        is_narrow=False,
    )


CASES |= {
    # Marlin pads this width to 128.
    "int4-marlin": on_marlin("int4", moe_intermediate_size=96),
    "int4-shared-marlin": on_marlin("int4-shared", {"linear_backend": "marlin"}),
    "nvfp4-shared": replace(
        CASES["nvfp4"],
        changes=CASES["nvfp4"].changes | WITH_SHARED,
        parts="gate top-k shared shared-gate",
    ),
    "gptq-marlin": on_marlin("gptq", moe_intermediate_size=256),
    "awq-marlin": on_marlin("awq"),
    "gpt-oss-marlin": on_marlin("gpt-oss"),
    "v4-marlin": on_marlin("v4", backend="DeferringMarlinExperts"),
    "nemotron-marlin": on_marlin("nemotron-nvfp4"),
    "nvfp4-marlin": on_marlin("nvfp4"),
    "nvfp4-marlin-fp16": on_marlin("nvfp4", {"dtype": "float16"}),
}
