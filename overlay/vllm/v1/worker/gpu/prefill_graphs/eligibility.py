# SPDX-License-Identifier: Apache-2.0
"""Say why an engine gets no prefill graphs, or none of the whole model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8DynamicTensorSym,
)
from vllm.model_executor.offloader.base import NoopOffloader, get_offloader
from vllm.overlay import reasons, steps
from vllm.overlay.device import Device, current_device, why_not_device
from vllm.overlay.paths.prefill_graphs import MOST_TOKENS
from vllm.overlay.reasons import Checks, Reason, predicate, unless
from vllm.overlay.steps import name_of, unverified
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.worker.gpu.prefill_graphs.packing import CHUNK
from vllm.v1.worker.utils import AttentionGroup, groups_with_metadata_builders

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_FLASH = "vllm.v1.attention.backends.flash_attn.FlashAttentionMetadataBuilder"
_GDN = "vllm.v1.attention.backends.gdn_attn.GDNAttentionMetadataBuilder"
_FLASH_IMPL = "vllm.v1.attention.backends.flash_attn.FlashAttentionImpl"
_GDN_LAYER = (
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn."
    "QwenGatedDeltaNetAttention"
)


@predicate
def why_not_config(config: VllmConfig, device: Device) -> Checks:
    yield not MOST_TOKENS.read(), reasons.setting(MOST_TOKENS.name, "off")
    yield unless(why_not_device(device))
    yield unless(steps.why_not_plain(config))
    yield (
        config.parallel_config.data_parallel_size > 1,
        "they do not support data parallelism",
        reasons.use_tensor_parallelism("data"),
    )
    yield envs.VLLM_BATCH_INVARIANT, reasons.BATCH_INVARIANT


@predicate
def why_not_graphs(runner: GPUModelRunner) -> Checks:
    """Adds what only the loaded model and its backends tell."""
    yield unless(steps.why_not_runner(runner))
    yield unless(why_not_config(runner.vllm_config, current_device()))
    yield (
        steps.replays_metadata(runner),
        "the model skips tokens in steps that are too large for vLLM's own graphs",
    )
    yield (
        runner.cudagraph_manager.cudagraph_mode.mixed_mode() != CUDAGraphMode.PIECEWISE,
        "vLLM captures no prefill in pieces",
        reasons.USE_GRAPHS,
    )
    yield type(get_offloader()) is not NoopOffloader, reasons.OFFLOADED
    for group in groups_of(runner):
        builder = steps.for_text(group.get_metadata_builder())
        advice = steps.to_get_default_backend(runner.vllm_config, group.kv_cache_spec)
        yield (
            name_of(builder) not in steps.BUILDERS and not steps.plans_on_host(builder),
            Reason(unverified(builder), advice),
        )
        # Other sharding of queries happens between the pieces, anew in each step.
        yield getattr(builder, "use_sp_shardq", False), "its projections are sharded"
    yield (
        any(map(_scales_by_batch, runner.get_model().modules())),
        "activations share one scale, which padding would change",
    )


@predicate
def why_not_whole(runner: GPUModelRunner) -> Checks:
    """The model is then captured in pieces, as vLLM does it."""
    yield (
        not runner.cudagraph_manager.cudagraph_mode.has_full_cudagraphs(),
        "cudagraph_mode has no FULL graphs",
    )
    yield runner.vllm_config.kv_transfer_config, "a KV connector sees each layer"
    for group in groups_of(runner):
        builder = group.get_metadata_builder()
        why_not = {_FLASH: _why_not_flash, _GDN: _why_not_gdn}.get(name_of(builder))
        yield why_not is None, "its attention plans a prefill on the host"
        for layer in layers_of(runner, group):
            yield unless(why_not and why_not(builder, layer))
    yield _has_other_breaks(runner), "the model keeps more than attention out of graphs"


def has_linear_attention(runner: GPUModelRunner) -> bool:
    builders = (group.get_metadata_builder() for group in groups_of(runner))
    return _GDN in map(name_of, builders)


def groups_of(runner: GPUModelRunner) -> Iterator[AttentionGroup]:
    for groups in runner.attn_groups:
        yield from groups_with_metadata_builders(groups)


def layers_of(runner: GPUModelRunner, group: AttentionGroup) -> list[torch.nn.Module]:
    layers = runner.compilation_config.static_forward_context
    return [layers[name] for name in group.layer_names]


@predicate
def _why_not_flash(builder: AttentionMetadataBuilder, layer: torch.nn.Module) -> Checks:
    impl = getattr(layer, "impl", layer)
    yield name_of(impl) != _FLASH_IMPL, unverified(impl)
    version = impl.vllm_flash_attn_version
    yield version != 3, f"FlashAttention {version} has not been verified with them"
    yield builder.use_doc_segments, "attention is split by document"


@predicate
def _why_not_gdn(builder: AttentionMetadataBuilder, layer: torch.nn.Module) -> Checks:
    from vllm.third_party.flash_linear_attention.ops import utils as fla

    yield name_of(layer) != _GDN_LAYER, unverified(layer)
    backend = builder.gdn_prefill_backend
    yield (
        backend not in ("triton", "flashinfer")
        or builder.plan_flashinfer_kda_checkpoints
        or fla.is_tma_supported
        or fla.FLA_CHUNK_SIZE != CHUNK
        or (builder.checkpoint_alignment or 0) % CHUNK,
        f"this form of {backend}'s linear attention has not been verified with them",
    )
    # The other convolution takes its grid from the host.
    yield (
        (layer.head_k_dim, layer.head_v_dim, layer.conv_kernel_size) != (128, 128, 4)
        or {layer.conv1d.weight.dtype, layer.get_state_dtype()[0]} != {torch.bfloat16}
        or layer.conv1d.bias is not None
        or layer.activation not in ("silu", "swish"),
        "vLLM's fused convolution does not take its linear attention",
    )


def _has_other_breaks(runner: GPUModelRunner) -> bool:
    """In vLLM's own graphs of a model that is not compiled."""
    layers = {name for group in groups_of(runner) for name in group.layer_names}
    layers -= set(getattr(runner.speculator, "draft_attn_layer_names", ()))
    pieces = runner.cudagraph_manager.breakable_cg_runner
    entries = pieces.entries.values() if pieces else ()
    return any(each.capture.num_eager_breaks > len(layers) for each in entries)


def _scales_by_batch(module: torch.nn.Module) -> bool:
    method = getattr(module, "quant_method", None)
    if experts := getattr(method, "moe_quant_config", None):
        return (
            experts.quant_dtype in (torch.float8_e4m3fn, torch.int8)
            and experts.is_per_tensor
            and experts.a1_scale is None
        )
    owners = method, getattr(module, "scheme", None)
    keys = (getattr(each, "activation_quant_key", None) for each in owners)
    return kFp8DynamicTensorSym in keys
