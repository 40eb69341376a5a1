# SPDX-License-Identifier: Apache-2.0
"""Give the host values that a step graph reads addresses that never change."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor, UvaBuffer

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class Mirror:
    """A copy on the GPU of a tensor that vLLM rotates among pinned buffers."""

    def __init__(self, source: UvaBackedTensor, device: torch.device) -> None:
        self.source = source
        self.tensor = torch.empty_like(source.cpu, device=device)
        self._uploaded = b""

    def refresh(self) -> None:
        if (values := self.source.np.tobytes()) != self._uploaded:
            async_tensor_h2d(self.source.np, out=self.tensor)
            self._uploaded = values


class StaticInputs:
    """Every write is queued on the GPU's stream, after the steps still in flight."""

    def __init__(self, runner: GPUModelRunner, most_requests: int) -> None:
        self._device = runner.device
        self._slots = UvaBuffer(most_requests, torch.int64)
        self.block_counts = Mirror(runner.block_tables.num_blocks, runner.device)
        owners = (
            runner.req_states,
            runner.sampler.sampling_states,
            *runner.sampler.logits_processors[:2],  # The bias and the penalties.
            getattr(runner.model_state, "rope_state", None),
        )
        sources = dict.fromkeys(
            value
            for owner in filter(None, owners)
            for value in vars(owner).values()
            if isinstance(value, UvaBackedTensor)
        )
        others = (Mirror(source, runner.device) for source in sources)
        self._mirrors = [self.block_counts, *others]

    def load(self, slots: np.ndarray) -> np.ndarray:
        """Make the graphs serve the requests in these slots of the request state.

        Returns the pinned array that an input graph uploads the slots from.
        """
        for mirror in self._mirrors:
            mirror.refresh()
        # By way of the GPU, since the last step's graph may not have read it yet.
        self._slots.uva(len(slots)).copy_(async_tensor_h2d(slots, self._device))
        return self._slots.np[: len(slots)]

    @contextmanager
    def in_place_of_sources(self) -> Iterator[None]:
        """Have vLLM's kernels read the mirrors, so that a capture points at them."""
        rotating = [mirror.source.gpu for mirror in self._mirrors]
        for mirror in self._mirrors:
            mirror.source.gpu = mirror.tensor
        try:
            yield
        finally:
            for mirror, tensor in zip(self._mirrors, rotating, strict=True):
                mirror.source.gpu = tensor
