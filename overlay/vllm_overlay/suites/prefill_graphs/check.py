# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `prefill-graphs`."""

from collections.abc import Iterator

import numpy as np

from vllm.v1.worker.gpu.prefill_graphs.packing import Room, pack
from vllm_overlay.harness.finding import Finding


def findings() -> Iterator[Finding]:
    room, starts = Room(256, 8, 1), np.array([0, 1, 2, 100, 230])
    arrays = {
        name: np.empty(shape, kind) for name, (kind, shape) in room.fields().items()
    }
    is_decode = np.diff(starts) == 1
    pack(arrays, starts, is_decode, is_decode, {})
    rows = np.concatenate([arrays["decode_tokens"], arrays["prefill_tokens"]])
    wrong = np.count_nonzero(np.bincount(rows)[: starts[-1]] != 1)
    what = "tokens that linear attention would skip or see twice"
    yield Finding(what, "2 decodes, 2 prefills", str(wrong), not wrong)
