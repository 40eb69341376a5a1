# SPDX-License-Identifier: Apache-2.0
"""Give a step the graph that fits it. This is all that runs while serving."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from vllm.config import CUDAGraphMode
from vllm.overlay.paths.prefill_graphs import PATH
from vllm.overlay.ranks import on_any_rank
from vllm.v1.worker.gpu.prefill_graphs.packing import Room

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.cudagraph_utils import (
        BatchExecutionDescriptor,
        ModelCudaGraphManager,
    )
    from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
    from vllm.v1.worker.gpu.prefill_graphs.skipped import SkippedCode
    from vllm.v1.worker.utils import AttentionGroup


class PrefillGraphs:
    """The graphs hold collectives, so every rank makes the same choice."""

    def __init__(
        self,
        manager: ModelCudaGraphManager,
        descriptors: list[BatchExecutionDescriptor],
        attn_groups: list[list[AttentionGroup]],
        has_linear_attention: bool,
        skipped: SkippedCode,
    ) -> None:
        """`manager` has captured `descriptors`, which ascend, with `attn_groups`."""
        self.manager, self.descriptors = manager, descriptors
        self.attn_groups = attn_groups
        self._has_linear_attention, self._skipped = has_linear_attention, skipped

    def __contains__(self, descriptor: BatchExecutionDescriptor) -> bool:
        """Whether it is one of the graphs that hold the whole model."""
        return descriptor in self.manager.graphs

    def select(
        self,
        runner: GPUModelRunner,
        stock: BatchExecutionDescriptor,
        batch: BatchReqState,
        uniform_tokens: int | None,
    ) -> BatchExecutionDescriptor:
        """How to run the batch, given how vLLM would."""
        if uniform_tokens is not None or stock.cg_mode == CUDAGraphMode.FULL:
            return stock
        ours = self._smallest(batch, runner.decode_query_len)
        if (
            ours is None
            or ours.cg_mode == stock.cg_mode  # vLLM has pieces of that size itself.
            # A reload can leave the model without graphs.
            or not runner.cudagraph_manager._graphs_captured
            or _prefills_media(runner, batch)
        ):
            PATH.calls["stock"] += 1
            return stock
        if reason := on_any_rank(self._skipped.why_needed()):
            PATH.report("stock steps for now", reason)
            PATH.calls["stock"] += 1
            return stock
        PATH.count("whole" if ours in self else "pieces")
        return ours

    def _smallest(
        self, batch: BatchReqState, query_length: int
    ) -> BatchExecutionDescriptor | None:
        tokens, requests = batch.num_tokens, len(batch.req_ids)
        is_long = batch.num_scheduled_tokens > query_length
        prefills = np.count_nonzero(is_long | batch.is_prefilling_np)
        may_decode = not is_long.all()
        for each in self.descriptors:
            if each.num_tokens < tokens or requests > (each.num_reqs or requests):
                continue
            room = Room(each.num_tokens, each.num_reqs, query_length)
            if not self._has_linear_attention or room.holds(
                tokens, prefills, may_decode
            ):
                return each
        return None


def _prefills_media(runner: GPUModelRunner, batch: BatchReqState) -> bool:
    cache = runner.encoder_cache
    return cache is not None and any(
        is_prefilling and cache.mm_features.get(request)
        for request, is_prefilling in zip(
            batch.req_ids, batch.is_prefilling_np, strict=True
        )
    )
