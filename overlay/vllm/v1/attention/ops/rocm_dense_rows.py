# SPDX-License-Identifier: Apache-2.0
"""Let ROCm's chunked sparse decode kernel read its compressed keys from dense rows.

The kernel takes a flat list of cache slots and an `indptr` into it. Given one of the
tuples here in place of `indptr`, it takes a dense `[rows, width]` tensor in place of
the list, and visits the same slots in the same order. The tensor has as many elements
as the list would, so the number of splits is the same too.
"""

from typing import Any, NamedTuple

import torch

from vllm.triton_utils import tl, triton


class SlotRows(NamedTuple):
    """Each row starts with `lengths[row]` cache slots."""

    lengths: torch.Tensor
    # Of the whole buffer. A graph may replay rows wider than those it captured.
    stride: tl.constexpr


class TopkRows(NamedTuple):
    """Each row holds positions within its request, and -1 anywhere among them."""

    is_valid_token: torch.Tensor
    token_to_req: torch.Tensor
    block_table: torch.Tensor
    stride: tl.constexpr
    width: tl.constexpr
    table_stride: tl.constexpr
    block_size: tl.constexpr


DenseRows = SlotRows | TopkRows


@triton.jit
def open_row(indices_ptr: tl.tensor, rows: "Any", row: tl.tensor) -> "Any":
    """Return a row in the form that `load_slots` takes, and its number of slots."""
    if isinstance(rows, tl.tensor):
        opened = tl.load(rows + row)
        length = tl.load(rows + row + 1) - opened
    elif len(rows) == 2:
        opened = row * rows.stride
        length = tl.minimum(tl.maximum(tl.load(rows.lengths + row), 0), rows.stride)
    else:
        opened, length = _map_row(indices_ptr + row * rows.stride, rows, row)
    return opened, length


@triton.jit
def load_slots(
    indices_ptr: tl.tensor,
    opened: tl.tensor,
    first: tl.tensor,
    offsets: tl.tensor,
    mask: "Any" = None,
) -> tl.tensor:
    """The slots at `first + offsets` in a row. Only those within `mask` are of use."""
    # A row is either its slots, or where they start.
    if len(opened.shape) == 1:
        slots = tl.gather(opened, tl.minimum(first + offsets, opened.shape[0] - 1), 0)
    elif mask is None:
        slots = tl.load(indices_ptr + opened + first + offsets)
    else:
        slots = tl.load(indices_ptr + opened + first + offsets, mask, -1)
    return slots


@triton.jit
def _map_row(row_ptr: tl.tensor, rows: "Any", row: tl.tensor) -> "Any":
    """The cache slots of a top-k row, with no holes between them, and their number."""
    columns = tl.arange(0, rows.width)
    positions = tl.load(row_ptr + columns)
    present = (positions >= 0) & tl.load(rows.is_valid_token + row)
    table_ptr = rows.block_table + tl.load(rows.token_to_req + row) * rows.table_stride
    blocks = tl.load(table_ptr + positions // rows.block_size, present, 0)
    count = tl.sum(present.to(tl.int32))
    end = tl.max(tl.where(present, columns + 1, 0))
    slots = blocks * rows.block_size + positions % rows.block_size
    # The usual row has all its -1 entries at the end.
    if end > count:
        order = tl.sort(tl.where(present, columns, columns + rows.width))
        slots = tl.gather(slots, order % rows.width, 0)
    return slots, count
