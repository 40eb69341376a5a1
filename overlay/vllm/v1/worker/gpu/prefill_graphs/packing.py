# SPDX-License-Identifier: Apache-2.0
"""Lay a batch out for Gated DeltaNet's kernels, in arrays of a fixed size.

The layer gathers the decodes' tokens for its recurrent kernel and the prefills' for its
chunked one, and scatters both results back. Here both parts have a fixed number of
tokens and sequences:

- A spare sequence is empty and has the null state, so no kernel reads or writes for it.
- A spare token is the batch's last row. That is padding, unless prefills fill the batch
  alone. Then only the decodes have spare tokens, and the prefills' scatter comes last.
- The prefills end where their part ends. A chunked kernel may load past the end of a
  sequence and multiply that by zero, so nothing uninitialised may follow one.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

# Tokens, in FLA's kernels and in FlashInfer's. Checkpoints lie between chunks.
CHUNK = 64
_MOST_PREFILLS = 16


class Room(NamedTuple):
    """What one graph has room for."""

    tokens: int
    requests: int
    # The most tokens of a decode: one, and its drafts.
    query_length: int

    @property
    def prefills(self) -> int:
        """Even an empty one costs a chunk, so a small graph has few."""
        return min(2 + self.tokens // 256, _MOST_PREFILLS, self.requests)

    def holds(self, tokens: int, prefills: int, may_decode: bool) -> bool:
        return tokens + may_decode <= self.tokens and prefills <= self.prefills

    def fields(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Each array's dtype, which is the one that vLLM gives it, and its shape."""
        decodes, prefills = self.requests, self.prefills
        decode_tokens = min(decodes * self.query_length, self.tokens)
        chunks = self.tokens // CHUNK + prefills
        return {
            # For the decodes and then the prefills: which request of the batch it is.
            "requests": ("int64", (decodes + prefills,)),
            "is_spare": ("bool", (decodes + prefills, 1)),
            "decode_tokens": ("int64", (decode_tokens,)),
            "decode_starts": ("int32", (decodes + 1,)),
            "prefill_tokens": ("int64", (self.tokens,)),
            "prefill_starts": ("int32", (prefills + 1,)),
            "has_state": ("bool", (prefills,)),
            # Each chunk's prefill and its number in it, and each prefill's first chunk.
            "chunks": ("int32", (chunks, 2)),
            "chunk_starts": ("int64", (prefills + 1,)),
            # After how many tokens a prefill's state is cached, and in which block.
            "checkpoint_offsets": ("int32", (prefills,)),
            "checkpoint_blocks": ("int32", (prefills,)),
            # FlashInfer keeps the states that have a row in its buffer: by chunk and
            # by prefill.
            "rows_by_chunk": ("int64", (chunks,)),
            "checkpoint_rows": ("int64", (prefills,)),
        }


def pack(
    to: Mapping[str, np.ndarray],
    starts: np.ndarray,
    is_decode: np.ndarray,
    has_state: np.ndarray,
    checkpoints: Mapping[int, tuple[int, int]],
) -> None:
    """Fill every array of `Room.fields`, from a padded batch's values by request."""
    lengths, tokens = np.diff(starts), len(to["prefill_tokens"])
    decodes = np.flatnonzero(is_decode & (lengths > 0))
    prefills = np.flatnonzero(~is_decode & (lengths > 0))
    to["requests"][:], to["is_spare"][:] = 0, True
    for first, requests in (0, decodes), (len(to["decode_starts"]) - 1, prefills):
        to["requests"][first : first + len(requests)] = requests
        to["is_spare"][first : first + len(requests)] = False

    in_decode = is_decode.repeat(lengths)
    decoded, prefilled = np.flatnonzero(in_decode), np.flatnonzero(~in_decode)
    to["decode_tokens"][:] = to["prefill_tokens"][:] = tokens - 1
    to["decode_tokens"][: len(decoded)] = decoded
    to["prefill_tokens"][tokens - len(prefilled) :] = prefilled
    _accumulate(to["decode_starts"], lengths[decodes])
    _accumulate(to["prefill_starts"], lengths[prefills])
    to["prefill_starts"][:] += tokens - len(prefilled)
    to["has_state"][:] = False
    to["has_state"][: len(prefills)] = has_state[prefills]

    counts = -(-lengths[prefills] // CHUNK)
    _accumulate(to["chunk_starts"], counts)
    owners = np.arange(len(prefills)).repeat(counts)
    to["chunks"][:] = 0, tokens // CHUNK + 1  # Past the end, where all is masked.
    to["chunks"][: len(owners), 0] = owners
    to["chunks"][: len(owners), 1] = np.arange(len(owners)) - to["chunk_starts"][owners]
    _pack_checkpoints(to, [checkpoints.get(each) for each in prefills.tolist()])


def _pack_checkpoints(
    to: Mapping[str, np.ndarray], checkpoints: list[tuple[int, int] | None]
) -> None:
    to["checkpoint_offsets"][:] = to["checkpoint_blocks"][:] = 0
    to["checkpoint_rows"][:], to["rows_by_chunk"][:] = 0, -1
    wanted = ((n, *each) for n, each in enumerate(checkpoints) if each and each[0])
    for row, (prefill, offset, block) in enumerate(wanted):
        to["checkpoint_offsets"][prefill] = offset
        to["checkpoint_blocks"][prefill] = block
        to["checkpoint_rows"][prefill] = row
        to["rows_by_chunk"][to["chunk_starts"][prefill] + offset // CHUNK - 1] = row


def _accumulate(starts: np.ndarray, lengths: np.ndarray) -> None:
    starts[0], starts[1:] = 0, lengths.sum()
    starts[1 : len(lengths) + 1] = lengths.cumsum()
