# SPDX-License-Identifier: Apache-2.0
"""Gated DeltaNet's metadata for a batch with prefills, at addresses that never change.

It has the form that vLLM gives a batch of prefills and speculative decodes, so the
layer runs as it is. A decode without drafts is a speculative one with none.
"""

import math

import numpy as np
import torch

from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import (
    GDNAttentionMetadata,
    GDNAttentionMetadataBuilder,
    GDNFlashInferCheckpointPlan,
)
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID
from vllm.v1.worker.gpu.prefill_graphs.packing import CHUNK, Room, pack

_ALIGNMENT = 16


class _Buffers:
    """One graph's arrays. They share their storage, so that one copy uploads them."""

    def __init__(self, room: Room, device: torch.device) -> None:
        self.room, fields = room, room.fields()
        spans, end = {}, 0
        for name, (dtype, shape) in fields.items():
            start = round_up(end, _ALIGNMENT)
            end = start + np.dtype(dtype).itemsize * math.prod(shape)
            spans[name] = slice(start, end)
        self._on_host = np.zeros(end, np.uint8)
        self._on_gpu = torch.zeros(end, dtype=torch.uint8, device=device)
        self.host, self.gpu = {}, {}
        for name, (dtype, shape) in fields.items():
            self.host[name] = self._on_host[spans[name]].view(dtype).reshape(shape)
            own = self._on_gpu[spans[name]]
            self.gpu[name] = own.view(getattr(torch, dtype)).view(shape)
        sequences = room.requests + room.prefills
        self.states = own.new_zeros(sequences, room.query_length, dtype=torch.int32)
        self.accepted = own.new_ones(room.requests, dtype=torch.int32)

    def upload(self) -> None:
        async_tensor_h2d(self._on_host, out=self._on_gpu)


class PaddedGDNBuilder(GDNAttentionMetadataBuilder):
    def __init__(self, stock: GDNAttentionMetadataBuilder) -> None:
        self.__dict__.update(stock.__dict__)
        self.supports_update_block_table = False
        # With prefix caching, the model's state sets it before each build.
        self.mamba_aligned_state_indices: torch.Tensor | None = None
        # By a graph's tokens.
        self._graphs: dict[int, tuple[_Buffers, GDNAttentionMetadata]] = {}

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> GDNAttentionMetadata:
        """Every sequence is empty, so the capture touches no state."""
        batch = common_attn_metadata
        if (tokens := batch.num_actual_tokens) not in self._graphs:
            room = Room(tokens, batch.num_reqs, self.num_spec + 1)
            buffers = _Buffers(room, batch.query_start_loc.device)
            self._graphs[tokens] = buffers, self._metadata(buffers)
        buffers, metadata = self._graphs[tokens]
        nothing = np.zeros(0, bool)
        pack(buffers.host, np.zeros(1, np.int32), nothing, nothing, {})
        buffers.upload()
        buffers.states.fill_(NULL_BLOCK_ID)
        return metadata

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: torch.Tensor | None = None,
        num_decode_draft_tokens_cpu: torch.Tensor | None = None,
        fast_build: bool = False,
    ) -> GDNAttentionMetadata:
        batch = common_attn_metadata
        buffers, metadata = self._graphs[batch.num_actual_tokens]
        starts = batch.query_start_loc_cpu.numpy()
        lengths = np.diff(starts)
        has_state = batch.seq_lens_cpu_upper_bound.numpy() > lengths
        if num_decode_draft_tokens_cpu is None:
            is_decode = has_state & (lengths == 1)
        else:
            is_decode = num_decode_draft_tokens_cpu.numpy() >= 0
        checkpoints = batch.mamba_prefill_checkpoints or {}
        pack(buffers.host, starts, is_decode, has_state, checkpoints)
        buffers.upload()

        room, requests = buffers.room, buffers.gpu["requests"]
        blocks = self.mamba_aligned_state_indices
        if blocks is None:
            blocks = batch.block_table_tensor
        blocks = blocks[:, : room.query_length]
        torch.index_select(blocks, 0, requests, out=buffers.states)
        buffers.states.masked_fill_(buffers.gpu["is_spare"], NULL_BLOCK_ID)
        if num_accepted_tokens is not None:
            decodes = requests[: room.requests]
            torch.index_select(num_accepted_tokens, 0, decodes, out=buffers.accepted)
        return metadata

    def _metadata(self, buffers: _Buffers) -> GDNAttentionMetadata:
        room, gpu = buffers.room, buffers.gpu
        decode_states = buffers.states[: room.requests]
        prefill_states = buffers.states[room.requests :, 0]
        checkpoint = plan = None
        has_checkpoints = self.checkpoint_alignment is not None
        if has_checkpoints and self.vllm_config.cache_config.enable_prefix_caching:
            checkpoint = MambaPrefillCheckpointMetadata(
                gpu["checkpoint_offsets"], gpu["checkpoint_blocks"]
            )
        if checkpoint and self.plan_flashinfer_checkpoints:
            plan = GDNFlashInferCheckpointPlan(
                every_n_tokens=CHUNK,
                num_checkpoints=room.prefills,
                cu_starts=gpu["chunk_starts"],
                rows=gpu["checkpoint_rows"],
                slots=gpu["rows_by_chunk"],
            )
        return GDNAttentionMetadata(
            num_actual_tokens=room.tokens,
            num_decodes=0,
            num_decode_tokens=0,
            num_spec_decodes=room.requests,
            num_spec_decode_tokens=len(gpu["decode_tokens"]),
            spec_sequence_masks=gpu["is_spare"],  # The layer asks only if there is one.
            spec_token_indx=gpu["decode_tokens"],
            spec_query_start_loc=gpu["decode_starts"],
            spec_state_indices_tensor=decode_states,
            num_accepted_tokens=buffers.accepted if self.use_spec_decode else None,
            num_prefills=room.prefills,
            # It decides only whether FlashInfer splits long sequences, which would
            # write to the null state.
            num_prefill_tokens=0,
            non_spec_token_indx=gpu["prefill_tokens"],
            non_spec_query_start_loc=gpu["prefill_starts"],
            non_spec_state_indices_tensor=prefill_states,
            has_initial_state=gpu["has_state"],
            prefill_query_start_loc=gpu["prefill_starts"],
            prefill_state_indices=prefill_states,
            prefill_has_initial_state=gpu["has_state"],
            chunk_indices=gpu["chunks"],
            chunk_offsets=gpu["chunk_starts"],
            checkpoint=checkpoint,
            flashinfer_checkpoint_plan=plan,
        )
