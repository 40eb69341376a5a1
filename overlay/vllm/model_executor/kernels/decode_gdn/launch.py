# SPDX-License-Identifier: Apache-2.0
"""The kernel for one kind of layer, and the calls that it takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from vllm.model_executor.kernels.jit.kernels import Kernels

SIZE, TAPS, MAX_TOKENS = 128, 4, 64
_THREADS = 512


class Weights(NamedTuple):
    taps: torch.Tensor
    gates: torch.Tensor
    decay_logs: torch.Tensor
    decay_biases: torch.Tensor
    weight: torch.Tensor
    epsilon: float


class Step(NamedTuple):
    """A row for each token, and then the caches that its slot is in."""

    hidden: torch.Tensor
    projected: torch.Tensor
    slots: torch.Tensor
    # By slot, channel and token.
    windows: torch.Tensor
    states: torch.Tensor


@dataclass(frozen=True)
class Gdn(Kernels):
    file, headers = Path(__file__).with_name("kernel.cuh"), ("warp",)
    dtype: torch.dtype
    hidden: int
    # One rank's.
    key_heads: int
    value_heads: int
    state: torch.dtype = torch.float32
    bias: torch.dtype = torch.bfloat16
    weight: torch.dtype = torch.bfloat16
    # Otherwise it is a sigmoid.
    has_silu_gate: bool = True

    def __str__(self) -> str:
        return f"{self.value_heads} value heads on {self.key_heads} key heads"

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * SIZE

    def constants(self) -> dict[str, object]:
        return {
            **{"T": self.dtype, "State": self.state},
            **{"Bias": self.bias, "Weight": self.weight},
            **{"kKeyHeads": self.key_heads, "kValueHeads": self.value_heads},
            **{"kHidden": self.hidden, "kHasSiluGate": self.has_silu_gate},
        }

    def new_readers(self, device: torch.device) -> torch.Tensor:
        """A layer's own, for as long as its graphs live."""
        return torch.zeros(
            MAX_TOKENS * self.key_heads, dtype=torch.int32, device=device
        )

    def reads(
        self,
        hidden: torch.Tensor,
        slots: torch.Tensor,
        windows: torch.Tensor,
        states: torch.Tensor,
    ) -> bool:
        heads = self.value_heads
        return (
            (hidden.dtype, hidden.shape[1:]) == (self.dtype, (self.hidden,))
            and hidden.is_contiguous()
            and hidden.data_ptr() % 16 == 0
            and (slots.dtype, slots.ndim) == (torch.int32, 1)
            and 0 < len(slots) <= min(len(hidden), MAX_TOKENS)
            and (windows.dtype, windows.shape[1:])
            == (self.dtype, (self.channels, TAPS - 1))
            and (states.dtype, states.shape[1:]) == (self.state, (heads, SIZE, SIZE))
            and states[0].is_contiguous()
            and (states.data_ptr() | states.stride(0) * states.itemsize) % 16 == 0
        )

    def __call__(
        self, weights: Weights, step: Step, readers: torch.Tensor
    ) -> torch.Tensor:
        """Rows past the last slot are left as they are allocated, as stock's are."""
        output = step.hidden.new_empty((len(step.hidden), self.value_heads * SIZE))
        strides = {
            f"{name}_stride": getattr(step, name).stride(0) for name in Step._fields[:3]
        }
        names = "window_stride", "channel_stride", "tap_stride"
        words = self.pack(
            **step._asdict(),
            **weights._asdict(),
            **strides,
            **dict(zip(names, step.windows.stride(), strict=True)),
            state_stride=step.states.stride(0),
            readers=readers,
            output=output,
        )
        early = *weights[:5], step.slots, step.windows, step.states, readers
        grid = self.value_heads, len(step.slots)
        self.program().launch("decode_gdn", grid, _THREADS, words, early=early)
        return output
