# SPDX-License-Identifier: Apache-2.0
"""One call of the planner: its arguments, and arrays for what it writes."""

from dataclasses import dataclass

import numpy as np

# In the order of native/harness.cu, after the four inputs.
OUTPUTS = ("range", "info", "kv_begin", "kv_end", "kv_split", "row_splits", "cost")
_UNWRITTEN = -7


@dataclass(frozen=True)
class Case:
    qo_lens: list[int]
    kv_lens: list[int]
    heads: int = 4
    buckets: int = 148
    qo_tile: int = 128
    kv_tile: int = 256
    causal: bool = True
    qo_offsets: list[int] | None = None
    # Negative for the adaptive planner.
    splits: int = 1
    pack_factor: int = 1
    # Ask for the outputs that MSA's callers want only when they split.
    all_outputs: bool = False

    def scalars(self) -> np.ndarray:
        sizes = (self.qo_tile, self.kv_tile, len(self.qo_lens), self.heads)
        rest = (self.buckets, self.causal, self.splits, self.pack_factor)
        return np.array([*sizes, *rest], np.int32)

    def arrays(self) -> list[np.ndarray]:
        """The inputs, then `OUTPUTS`. An empty array stands for a null pointer."""
        segments = np.cumsum([0, *self.qo_lens])
        inputs = (segments, self.qo_lens, self.kv_lens, self.qo_offsets or [])
        tiles = sum(-(-length // self.qo_tile) for length in self.qo_lens)
        items = max(1, tiles * self.heads * abs(self.splits))
        optional = self.all_outputs or self.splits != 1
        outputs = (
            (self.buckets, np.int64),
            (items, np.int64),
            *[(items * optional, np.int32)] * 3,
            (segments[-1] * optional, np.int32),
            (2 * optional, np.int32),  # Floats, compared by their bits.
        )
        return [
            *(np.array(values, np.int32) for values in inputs),
            *(np.full(size, _UNWRITTEN, kind) for size, kind in outputs),
        ]
