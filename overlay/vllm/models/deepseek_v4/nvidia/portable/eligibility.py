# SPDX-License-Identifier: Apache-2.0
"""When a model takes the portable path, and what that path cannot serve."""

from typing import Any

import torch

import vllm.envs as envs
from vllm.config import VllmConfig
from vllm.config.kernel import MEGA_MOE_BACKENDS
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    HEAD_DIM,
    HEADS,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import (
    MAX_KEYS,
    TOP_KS,
)
from vllm.overlay.device import Device, current_device
from vllm.overlay.paths.dsv4_portable import PATH
from vllm.overlay.reasons import Checks, predicate
from vllm.utils.import_utils import has_cutedsl

_CAPABILITIES = (80, 86, 89, 90)
# The attention kernel has a row of its launch grid for each token.
_MAX_TOKENS = 65535


def portable_attention(vllm_config: VllmConfig) -> Any:
    """The attention layer's class, or None to leave the model to stock."""
    device = current_device()
    if not (reason := _why_portable(device)):
        return None
    if refusal := why_not_portable(vllm_config, device):
        raise ValueError(
            f"DeepSeek-V4 takes the portable path here, because {reason}. That path "
            f"{refusal}."
        )
    PATH.report("experimental portable path", reason, warn=True, on=True)
    from vllm.models.deepseek_v4.nvidia.portable.attention import PortableAttention

    return PortableAttention


def _why_portable(device: Device) -> str | None:
    setting = envs.VLLM_OVERLAY_DSV4_PORTABLE
    if setting == "0" or not device.capability:
        return None
    if device.capability < 90:
        return "DeepGEMM and FlashMLA do not run on this GPU"
    return "VLLM_OVERLAY_DSV4_PORTABLE is 1" if setting == "1" else None


@predicate
def why_not_portable(vllm_config: VllmConfig, device: Device) -> Checks:
    """Check the configuration and the card. Each reason also gives the fix."""
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    config, drafts = model.hf_config, vllm_config.speculative_config

    yield (
        device.capability not in _CAPABILITIES,
        (
            "needs compute capability 8.0, 8.6, 8.9 or 9.0. Use such a GPU, or on "
            "a newer one unset VLLM_OVERLAY_DSV4_PORTABLE"
        ),
    )
    yield not has_cutedsl(), "needs CuTe DSL. Install nvidia-cutlass-dsl"
    yield model.dtype != torch.bfloat16, "runs in BF16. Pass --dtype bfloat16"
    yield (
        model.quantization not in (None, "deepseek_v4_fp8"),
        f"cannot read {model.quantization} weights. Use DeepSeek's own checkpoint",
    )
    yield (
        (config.head_dim, config.qk_rope_head_dim) != (512, 64)
        or (config.index_n_heads, config.index_head_dim) != (HEADS, HEAD_DIM)
        or config.index_topk not in TOP_KS
        or getattr(config, "vision_n_layers", 0) > 0,
        (
            "serves only the attention of V4-Flash and V4-Pro, without vision. Use "
            "one of those models, and remove any --hf-overrides of it"
        ),
    )
    yield (
        model.max_model_len > 4 * MAX_KEYS,
        f"serves up to {4 * MAX_KEYS} tokens. Lower --max-model-len",
    )
    yield (
        vllm_config.scheduler_config.max_num_batched_tokens > _MAX_TOKENS,
        f"takes up to {_MAX_TOKENS} tokens a step. Lower --max-num-batched-tokens",
    )
    yield (
        parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "has no context parallelism. Use tensor or pipeline parallelism",
    )
    yield (
        vllm_config.lora_config is not None,
        "has no LoRA. Leave out --enable-lora",
    )
    yield (
        drafts is not None and drafts.method != "mtp",
        'drafts only with MTP. Set "method": "mtp" in --speculative-config',
    )
    yield (
        vllm_config.attention_config.backend is not None,
        "has its own attention. Leave out --attention-backend",
    )
    yield (
        vllm_config.kernel_config.moe_backend in MEGA_MOE_BACKENDS,
        "has no MegaMoE. Leave out --moe-backend",
    )
    yield (
        envs.VLLM_BATCH_INVARIANT,
        "is not batch-invariant. Unset VLLM_BATCH_INVARIANT",
    )
    yield (
        envs.VLLM_OVERLAY_INDEXER_BACKEND == "upstream",
        "cannot run stock's indexer. Unset VLLM_OVERLAY_INDEXER_BACKEND",
    )
