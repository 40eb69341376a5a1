# SPDX-License-Identifier: Apache-2.0
"""Have the ranks of a tensor-parallel group decide alike."""

from typing import TypeVar

import torch

from vllm.distributed import get_tp_group
from vllm.overlay.reasons import Reason

_Result = TypeVar("_Result")


def of_all_ranks(own: _Result) -> list[_Result]:
    """Every rank of the tensor-parallel group has to call this, whatever it found."""
    try:
        group = get_tp_group()
    except AssertionError:  # There is no group, as in vLLM's own tests of the worker.
        return [own]
    ranks = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(ranks, own, group.cpu_group)
    return ranks


def on_any_rank(reason: str | None) -> str | None:
    """This rank's reason to run stock, or else another's. All ranks call this."""
    theirs = next(filter(None, of_all_ranks(reason)), None)
    advice = getattr(theirs, "advice", None)
    return reason or (theirs and Reason(f"on another rank, {theirs}", advice))
