# SPDX-License-Identifier: Apache-2.0
"""What each of vLLM's backends needs in order to run a trial as it runs a step."""

from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch

from vllm.config import AttentionConfig, VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import fa_utils
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionImpl,
    TritonAttentionMetadata,
    TritonAttentionMetadataBuilder,
)
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

if TYPE_CHECKING:
    from vllm.model_executor.kernels.attention.decode.batch import Backend, Metadata
    from vllm.model_executor.kernels.attention.decode.trial import Trial
    from vllm.v1.attention.backends.flashinfer import FlashInferImpl

# Without these, Triton's kernel does not split the keys.
_SPLITS = (
    *("seq_threshold_3D", "num_par_softmax_segments"),
    *("softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum"),
)
# FlashInfer's take 400 MiB or more, so trials that live at once share one.
_WORKSPACES: WeakValueDictionary[torch.device, torch.Tensor] = WeakValueDictionary()


def unplanned(layer: "Backend", slots: torch.Tensor, **fields: Any) -> "Metadata":
    """FlashInfer has no such metadata, and gets FlashAttention's to plan from."""
    if isinstance(layer, TritonAttentionImpl):
        return TritonAttentionMetadata(**fields, **dict.fromkeys(_SPLITS), causal=True)
    return FlashAttentionMetadata(**fields, slot_mapping=slots)


def as_in_a_graph(trial: "Trial") -> "Trial":
    """Plan stock's work, as vLLM does once a step outside the layers."""
    layer, batch = trial.layer, trial.batch
    if isinstance(layer, TritonAttentionImpl):
        config = get_current_vllm_config()
        own = _spec(trial), _names(layer, config), config, trial.cache.device
        builder = TritonAttentionMetadataBuilder(*own)
        return replace(trial, batch=builder.build(0, _common(trial)))
    if getattr(layer, "vllm_flash_attn_version", None) == 3:
        splits = AttentionConfig().flash_attn_max_num_splits_for_cuda_graph
        batch.max_num_splits = splits
        batch.scheduler_metadata = fa_utils.get_scheduler_metadata(
            *(len(batch.seq_lens), batch.max_query_len, batch.max_seq_len),
            *(layer.num_heads, layer.num_kv_heads, layer.head_size, batch.seq_lens),
            qkv_dtype=trial.query.dtype,
            cu_seqlens_q=batch.query_start_loc,
            page_size=trial.cache.shape[2],
            causal=True,
            window_size=layer.sliding_window,
            num_splits=splits,
        )
    return trial


def flashinfers_page_size(layer: "FlashInferImpl") -> int:
    """It builds a kernel for each. `calibrate` has no cache to ask."""
    config = get_current_vllm_config()
    modules = config.compilation_config.static_forward_context
    cache = modules[_names(layer, config)[0]].kv_cache
    return cache.shape[2] if cache.ndim == 4 else 16


def as_flashinfer_needs_it(trial: "Trial") -> "Trial":
    """With its plan, and with the cache in the engine's layout."""
    from vllm.v1.attention.backends import flashinfer

    batch, device = trial.batch, trial.cache.device
    # The builder sizes its buffers by the engine's limits, which a trial may exceed.
    config = copy(get_current_vllm_config())
    for part in ("scheduler_config", "model_config", "cache_config"):
        setattr(config, part, copy(getattr(config, part)))
    config.scheduler_config.max_num_seqs = len(batch.seq_lens)
    config.model_config.max_model_len = batch.max_seq_len
    if config.cache_config.kv_cache_layout is None:
        layouts = flashinfer.FlashInferBackend.supported_kv_cache_layouts()
        config.cache_config.kv_cache_layout = layouts[0].name
    own = _spec(trial), _names(trial.layer, config), config, device
    builder = flashinfer.FlashInferMetadataBuilder(*own)
    builder.set_workspace_buffer(_WORKSPACES.get(device))
    planned = builder.build(0, _common(trial))
    if builder._workspace_buffer is not None:
        _WORKSPACES[device] = builder._workspace_buffer
    # A layer keeps the scales of its first call for good, and a trial's are made up.
    layer = copy(trial.layer)
    layer.bmm1_scale = layer.bmm2_scale = None
    is_by_head = planned.kv_cache_layout.is_block_contiguous
    cache = trial.cache.contiguous() if is_by_head else trial.cache
    return replace(trial, layer=layer, cache=cache, planned=planned)


def _names(layer: "Backend", config: VllmConfig) -> list[str]:
    modules = config.compilation_config.static_forward_context
    return [name for name in modules if getattr(modules[name], "impl", None) is layer]


def _spec(trial: "Trial") -> AttentionSpec:
    return AttentionSpec(
        block_size=trial.cache.shape[2],
        num_kv_heads=trial.layer.num_kv_heads,
        head_size=trial.layer.head_size,
        dtype=trial.cache.dtype,
        kv_quant_mode=get_kv_quant_mode(trial.layer.kv_cache_dtype),
    )


def _common(trial: "Trial") -> CommonAttentionMetadata:
    batch = trial.batch
    return CommonAttentionMetadata(
        query_start_loc=batch.query_start_loc,
        query_start_loc_cpu=batch.query_start_loc.cpu(),
        seq_lens=batch.seq_lens,
        num_reqs=len(batch.seq_lens),
        num_actual_tokens=batch.num_actual_tokens,
        max_query_len=batch.max_query_len,
        max_seq_len=batch.max_seq_len,
        block_table_tensor=batch.block_table,
        slot_mapping=trial.slots,
    )
