# SPDX-License-Identifier: Apache-2.0
"""Attention metadata that vLLM builds on the host in every step, beside the graphs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from vllm.config import CUDAGraphMode
from vllm.overlay import steps
from vllm.v1.worker.utils import AttentionGroup, groups_with_metadata_builders

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

Groups = list[list[AttentionGroup]]


class Planned(NamedTuple):
    groups: Groups
    # The input graph fills these.
    block_tables: tuple[torch.Tensor, ...]
    slot_mappings: torch.Tensor

    def build(self, runner: GPUModelRunner, batch: InputBatch) -> dict[str, Any]:
        """By layer. The batch must have the host's view of the lengths by now."""
        metadata: dict[str, Any] = runner.model_state.prepare_attn(
            batch,
            CUDAGraphMode.FULL,
            self.block_tables,
            self.slot_mappings,
            self.groups,
            runner.kv_cache_config,
        )
        if steps.replays_metadata(runner):
            runner.model_state.prepare_inputs(batch, runner.req_states)
        return metadata


class LeftToTheHost:
    """A model state that adds nothing to an input graph."""

    def __init__(self, state: object) -> None:
        self._state = state

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)

    def prepare_attn(self, *_: object, **__: object) -> dict[str, Any]:
        return {}

    prepare_inputs = prepare_attn


def split(runner: GPUModelRunner) -> tuple[Groups, Groups]:
    """The groups that an input graph holds, and those that plan on the host."""
    groups = runner.attn_groups
    if steps.replays_metadata(runner):
        return [[] for _ in groups], groups
    planned = [
        [
            group
            for group in groups_with_metadata_builders(each)
            if steps.plans_on_host(steps.for_text(group.get_metadata_builder()))
        ]
        for each in groups
    ]
    left_out = {id(group) for each in planned for group in each}
    return [[g for g in each if id(g) not in left_out] for each in groups], planned
