# SPDX-License-Identifier: Apache-2.0
"""Let FlashInfer draw from the few segments of the vocabulary that hold the top-k.

Its softmax and its draw take one block for a whole row. A token of the top-k lies in a
segment whose largest logit is among the k largest of all segments. Those segments keep
their order, so the same random number gives the same token.
"""

import torch

from vllm.overlay.watch import Members, Verdict, why_altered
from vllm.triton_utils import tl, triton
from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sample

# The tokens of a segment, and the most segments that are kept.
SEGMENT, KEPT = 64, 128


def _readers() -> list[Members]:
    """FlashInfer's functions that get the shortlist in place of the vocabulary."""
    from flashinfer import sampling

    names = "top_k_mask_logits", "top_p_sampling_from_probs"
    return [Members(sampling, ("top_k_top_p_sampling_from_logits", *names))]


# A wrapper on one of them would take places in the shortlist for tokens.
WRAPPED = Verdict(_readers, lambda: why_altered(_readers()))


def serves(vocabulary: int, top_k: int) -> bool:
    """Half of the segments are left for tokens that tie with the k-th."""
    is_large = vocabulary >= 4 * KEPT * SEGMENT and vocabulary % SEGMENT == 0
    return is_large and top_k <= KEPT // 2


def sample(
    logits: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor, out: torch.Tensor
) -> None:
    """With both filters. For top-k alone, FlashInfer's draw depends on the others."""
    values, tokens = shorten(logits, top_k)
    places = flashinfer_sample(values, top_k, top_p)
    torch.gather(tokens, 1, places[:, None].long(), out=out[:, None])


def warm_up(logits: torch.Tensor) -> None:
    if serves(logits.shape[1], 1):
        shorten(logits, logits.new_ones(len(logits), dtype=torch.int32))


def shorten(
    logits: torch.Tensor, top_k: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The kept segments' logits, padded with -inf, and their tokens."""
    rows, segments = len(logits), logits.shape[1] // SEGMENT
    largest = logits.view(rows, segments, SEGMENT).amax(2)
    kept = logits.new_empty(rows, KEPT, dtype=torch.int32)
    values = logits.new_empty(rows, KEPT * SEGMENT)
    tokens = torch.empty_like(values, dtype=torch.int64)
    sizes = segments, triton.next_power_of_2(segments), SEGMENT, KEPT
    _shorten[(rows,)](
        logits, largest, top_k, kept, values, tokens, *sizes, num_warps=16
    )
    return values, tokens


@triton.jit(do_not_specialize_on_alignment=["top_k"])
def _shorten(  # type: ignore[no-untyped-def]
    logits,
    largest,
    top_k,
    kept,
    values,
    tokens,
    SEGMENTS: tl.constexpr,
    PADDED: tl.constexpr,
    SEGMENT: tl.constexpr,
    KEPT: tl.constexpr,
):
    row, segments = tl.program_id(0), tl.arange(0, PADDED)
    is_real = segments < SEGMENTS
    own = tl.load(largest + row * SEGMENTS + segments, is_real, 0.0)
    # Unsigned numbers in the order of the floats. Both zeros get the same.
    bits = tl.where(own == 0, 0.0, own).to(tl.uint32, bitcast=True)
    keys = tl.where(bits >> 31 == 1, bits ^ 0xFFFFFFFF, bits | 0x80000000)
    keys = tl.where(is_real, keys, 0)

    # The k-th largest, a bit at a time.
    k = tl.load(top_k + row)
    pivot = tl.full((), 0, tl.uint32)
    for bit in tl.static_range(31, -1, -1):
        higher = pivot | (1 << bit)
        pivot = tl.where(tl.sum((keys >= higher).to(tl.int32)) >= k, higher, pivot)

    is_above, is_tied = (keys > pivot).to(tl.int32), (keys == pivot) & is_real
    fits = tl.cumsum(is_tied.to(tl.int32), 0) <= KEPT - tl.sum(is_above)
    is_kept = is_above | (is_tied & fits).to(tl.int32)
    tl.store(kept + row * KEPT + tl.cumsum(is_kept, 0) - 1, segments, is_kept == 1)
    tl.debug_barrier()

    places, within = tl.arange(0, KEPT)[:, None], tl.arange(0, SEGMENT)[None, :]
    is_used = places < tl.sum(is_kept)
    ids = tl.load(kept + row * KEPT + places, is_used, 0) * SEGMENT + within
    found = tl.load(logits + row * SEGMENTS * SEGMENT + ids, is_used, float("-inf"))
    to = (row * KEPT + places) * SEGMENT + within
    tl.store(values + to, found)
    tl.store(tokens + to, ids)
