# SPDX-License-Identifier: Apache-2.0
"""The top-k alone is exact, at every size and however the scores are spread."""

import math

import pytest
import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer import fused
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import Batch, Size
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import select

SPREADS = {
    "normal": lambda x: x,
    "around zero": lambda x: x - x.topk(512).values[-1],
    "negative": lambda x: -x.abs() - 1,
    "few values": torch.round,
    "equal": torch.zeros_like,
    "signed zeros": lambda x: x * 0,
    "neighbouring floats": lambda x: 1 + x * 1e-6,
    "every magnitude": lambda x: x.sign() * (x * 40).clamp(-100, 88).exp(),
    "one outlier": lambda x: x.index_fill(0, x.argmax(), 3e38),
    "ascending": lambda x: x.sort().values,
    "descending": lambda x: -x.sort().values,
}
LENGTHS = {
    512: (513, 2048, 4097, 8192, 8193, 12288, 12289, 32769, 65537, 131073, 262144),
    1024: (1025, 16384, 16385, 20481, 262144),
    2048: (2049, 32768, 32769, 36864, 36865, 262144),
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(
    "top_k", [512, *(pytest.param(k, marks=pytest.mark.gpu) for k in (1024, 2048))]
)
def test_tritons_takes_the_values_that_torch_does(device, spread, top_k):
    check(select, device, spread, top_k)


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("top_k", LENGTHS)
def test_hoppers_does_so_too_and_always_in_one_order(
    cuda_source, device, spread, top_k
):
    _, selector = fused.cuda_kernels(top_k, 1, 64)
    assert torch.equal(*(check(selector, device, spread, top_k) for _ in range(2)))


def check(kernel, device, spread, top_k):
    lengths = LENGTHS[top_k]
    random = torch.Generator().manual_seed(0)
    scores = torch.full((len(lengths), max(lengths)), -math.inf)
    for row, length in zip(scores, lengths, strict=True):
        row[:length] = SPREADS[spread](torch.randn(length, generator=random))
    maxima = scores.unflatten(1, (-1, 16)).max(2).values
    size = Size(len(lengths), 1, max(lengths), top_k)
    counts = torch.tensor(lengths, dtype=torch.int32, device=device)
    indices = counts.new_full((len(lengths), top_k), -2)
    buffer = torch.cat([scores, maxima], 1).to(device)
    kernel(Batch(size, None, None, counts, None, None), buffer, indices)
    for row, chosen in zip(scores, indices.cpu().long(), strict=True):
        assert len(chosen.unique()) == top_k
        assert chosen.min() >= 0
        assert torch.equal(row[chosen].sort().values, row.topk(top_k).values.flip(0))
    return indices
