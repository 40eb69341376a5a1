# SPDX-License-Identifier: Apache-2.0
"""The top-k alone is exact, at every size and however the scores are spread."""

import math

import pytest
import torch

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


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(
    ("top_k", "lengths"),
    [
        (512, (513, 2048, 4097, 8192, 8193, 32769, 65537, 131073, 262144)),
        pytest.param(1024, (1025, 16384, 16385, 262144), marks=pytest.mark.gpu),
        pytest.param(2048, (2049, 32768, 32769, 262144), marks=pytest.mark.gpu),
    ],
    ids=["512", "1024", "2048"],
)
def test_it_takes_the_values_that_torch_does(device, spread, top_k, lengths):
    random = torch.Generator().manual_seed(0)
    scores = torch.full((len(lengths), max(lengths)), -math.inf)
    for row, length in zip(scores, lengths, strict=True):
        row[:length] = SPREADS[spread](torch.randn(length, generator=random))
    maxima = scores.unflatten(1, (-1, 16)).max(2).values
    size = Size(len(lengths), 1, max(lengths), top_k)
    counts = torch.tensor(lengths, dtype=torch.int32, device=device)
    indices = counts.new_full((len(lengths), top_k), -2)
    buffer = torch.cat([scores, maxima], 1).to(device)
    select(Batch(size, None, None, counts, None, None), buffer, indices)
    for row, chosen in zip(scores, indices.cpu().long(), strict=True):
        assert len(chosen.unique()) == top_k
        assert chosen.min() >= 0
        assert torch.equal(row[chosen].sort().values, row.sort().values[-top_k:])
