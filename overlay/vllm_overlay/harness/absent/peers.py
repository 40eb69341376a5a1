# SPDX-License-Identifier: Apache-2.0
"""Make this process the first of several ranks, whose others are not there."""

import os
from contextlib import suppress
from typing import Any

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

from vllm.config import ParallelConfig
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm_overlay.harness.absent.device import constant


def install(parallel: ParallelConfig) -> None:
    """Collectives return at once, as if every rank were this one. No port is opened."""
    distributed, size = torch.distributed, parallel.world_size_across_dp
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    new_group = distributed.new_group
    distributed.new_group = lambda ranks=None, **_: new_group(ranks, backend="fake")
    distributed.all_gather_object = _gather
    parallel_state._node_count = constant(parallel.nnodes)
    MessageQueue.create_from_process_group = constant()
    os.environ.update(
        VLLM_DISABLE_PYNCCL="1",
        VLLM_ALLREDUCE_USE_SYMM_MEM="0",
        VLLM_ALLREDUCE_USE_FLASHINFER="0",
    )
    parallel.disable_custom_all_reduce = True
    with suppress(ImportError):  # The patch may be disabled.
        from vllm import overlay_ranks

        overlay_ranks.check_world = constant()


def _gather(gathered: list[Any], own: object, *_: object, **__: object) -> None:
    gathered[:] = [own] * len(gathered)
