# SPDX-License-Identifier: Apache-2.0
"""A shortlist holds every token that top-k would keep, in the vocabulary's order."""

import pytest
import torch

from tests.marks import is_offered

if not is_offered("step-graphs"):
    pytest.skip("this vLLM has no step-graphs", allow_module_level=True)

from vllm.v1.sample.ops.topk_topp_sampler import flashinfer_sample
from vllm.v1.worker.gpu.step_graphs import shortlist

QWEN = 248320


def logits_of(rows, vocabulary, device):
    """From BF16, so that many tie."""
    random = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(rows, vocabulary, generator=random)
    return logits.bfloat16().float().to(device)


def top(logits, k):
    """As FlashInfer masks them: all that tie with the k-th stay."""
    least = logits.topk(k).values[-1]
    return ((logits >= least) & (logits > -torch.inf)).nonzero().flatten()


@pytest.mark.parametrize("vocabulary", [32768, 151936, QWEN])
def test_it_has_the_top_k_with_their_ties(device, vocabulary):
    logits, ks = logits_of(7, vocabulary, device), [1, 20, 64, 50, 20, 2, 20]
    logits[1] -= 100
    logits[2, -100:] += 20  # In the last two segments.
    logits[3] = logits[3].round()
    logits[4, 3:] = -torch.inf
    logits[5] = -1
    logits[5, [5, 999, 7000]] = torch.tensor([0.0, -0.0, 0.0], device=device)
    top_k = torch.tensor(ks, dtype=torch.int32, device=device)
    for own, k, values, tokens in zip(
        logits, ks, *shortlist.shorten(logits, top_k), strict=True
    ):
        places = top(values, k)
        assert torch.equal(tokens[places], top(own, k))
        assert torch.equal(values[places], own[tokens[places]])


def test_more_ties_than_it_holds_displace_no_likelier_token(device):
    logits = torch.zeros(1, 32768, device=device)
    logits[0, -1] = 1
    top_k = torch.tensor([20], dtype=torch.int32, device=device)
    values, tokens = shortlist.shorten(logits, top_k)
    assert tokens[0, values.argmax()] == 32767 and values.isfinite().all()


@pytest.mark.parametrize(
    ("vocabulary", "top_k", "expected"),
    [(QWEN, 64, True), (QWEN, 65, False), (QWEN + 1, 1, False), (32000, 1, False)],
)
def test_it_serves_a_small_top_k_of_a_large_vocabulary(vocabulary, top_k, expected):
    assert shortlist.serves(vocabulary, top_k) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 32])
def test_flashinfer_draws_the_same_tokens_from_it(rows):
    logits = logits_of(rows, QWEN, "cuda")
    top_k = torch.arange(20, 20 + rows, dtype=torch.int32, device="cuda")
    top_p = torch.linspace(0.95, 0.5, rows, device="cuda")
    ours, seen = torch.empty_like(top_k, dtype=torch.int64), set()
    for seed in range(200):
        torch.manual_seed(seed)
        expected = flashinfer_sample(logits, top_k, top_p)
        torch.manual_seed(seed)
        shortlist.sample(logits, top_k, top_p, ours)
        assert ours.tolist() == expected.tolist()
        seen.add(ours[0].item())
    assert len(seen) > 5
