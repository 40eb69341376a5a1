# SPDX-License-Identifier: Apache-2.0
"""A small dense model for each format, and the kernel that vLLM gives its layers."""

from dataclasses import dataclass, field, replace

from tests.integration.moe_block.cases import E2M1, E4M3, compressed
from vllm_overlay.harness import models

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 320,
    "attention_bias": True,
}
GROUPS = {"strategy": "group", "group_size": 32}


@dataclass(frozen=True)
class Case:
    quantization: dict
    format: str
    kernel: str
    options: dict = field(default_factory=dict)
    changes: dict = field(default_factory=dict)
    is_narrow = False

    def write(self, directory):
        config = {"quantization_config": self.quantization} | self.changes
        models.write_config(directory, LLAMA | config)
        return self.options


def everywhere(*scheme):
    return compressed(*scheme) | {"ignore": ["lm_head"]}


CASES = {
    "fp8-channel": Case(
        everywhere(
            "float-quantized",
            E4M3 | {"strategy": "channel"},
            E4M3 | {"strategy": "token", "dynamic": True},
        ),
        "fp8-channel",
        "CutlassFp8LinearKernel",
    ),
    "fp8-tensor": Case(
        {"quant_method": "fp8", "activation_scheme": "static"},
        "fp8-channel",
        "CutlassFp8LinearKernel",
        {"dtype": "float16"},
    ),
    "int4": Case(
        everywhere("pack-quantized", {"num_bits": 4} | GROUPS),
        "int4",
        "HummingLinearKernel",
        changes={"attention_bias": False},
    ),
    "awq": Case(
        {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True},
        "int4",
        "HummingLinearKernel",
        {"dtype": "float16"},
    ),
    "auto-round": Case(
        {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}
        | {"packing_format": "auto_round:auto_gptq"},
        "int4",
        "HummingLinearKernel",
        changes={"attention_bias": False},
    ),
    "nvfp4": Case(
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
        | {"ignore": ["lm_head"]},
        "nvfp4",
        "HummingNvFp4LinearKernel",
    ),
    "mxfp4": Case(
        everywhere("mxfp4-pack-quantized", E2M1 | GROUPS),
        "mxfp4",
        "HummingMxFp4LinearKernel",
    ),
}
CASES |= {
    f"{name}-marlin": replace(
        case,
        kernel=case.kernel.replace("Humming", "Marlin"),
        options=case.options | {"linear_backend": "marlin"},
    )
    for name, case in CASES.items()
    if "Humming" in case.kernel
}
# Humming would quantise its activations, so that layer runs stock.
del CASES["mxfp4"]
# Humming pads these 320 rows to 512.
PADDED = replace(CASES["int4"], changes={"hidden_size": 320})
