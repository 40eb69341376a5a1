# SPDX-License-Identifier: Apache-2.0
"""The fused block chooses the experts that vLLM does, ties included.

On a GPU the comparison is with vLLM's own kernels, and otherwise with torch.
"""

import pytest
import torch

from tests.integration.absent_card import routers
from tests.marks import full, needs_block
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import (
    Router,
    RouterKind,
    Scoring,
)
from vllm_overlay.suites.moe_dispatch.block_routes import shares

pytestmark = needs_block
BF16 = torch.bfloat16
BIASED = {"renormalizes": True, "has_bias": True, "factor": 2.5}
KINDS = {
    "softmax": RouterKind(60, 4, Scoring.SOFTMAX, logit=BF16),
    "renormalised": RouterKind(128, 8, Scoring.SOFTMAX, renormalizes=True, logit=BF16),
    "sigmoid": RouterKind(64, 6, Scoring.SIGMOID, **BIASED),
    "grouped": RouterKind(
        96, 8, Scoring.SIGMOID_BY_TANH, groups=4, top_groups=2, **BIASED
    ),
    "v3": RouterKind(
        256, 8, Scoring.SIGMOID_BY_TANH, groups=8, top_groups=4, logit=BF16, **BIASED
    ),
    "v4": RouterKind(256, 6, Scoring.SQRT_SOFTPLUS, **BIASED),
}
GIVEN = RouterKind(8, 3, id=torch.int64)


@pytest.fixture
def device(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return device


def stock(kind, logits, biases):
    if logits.is_cuda:
        weights, ids = _on_the_gpu(kind, logits, biases)
    elif kind.groups > 1:
        grouping = kind.groups, kind.top_groups, kind.top_k
        weights, ids = routers.grouped(logits, *grouping, True, kind.factor, biases)
    else:
        weights = torch.empty(len(logits), kind.top_k)
        ids, rest = weights.long(), (None, logits, kind.renormalizes)
        if kind.scoring == Scoring.SOFTMAX:
            routers.softmax(weights, ids, *rest)
        elif kind.scoring == Scoring.SIGMOID:
            routers.sigmoid(weights, ids, *rest, biases, kind.factor)
        else:
            routers.softplus(weights, ids, *rest, kind.factor, biases)
    return torch.zeros_like(logits).float().scatter(1, ids.long(), weights)


def _on_the_gpu(kind, logits, biases):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe.router import router_factory

    names = {Scoring.SOFTMAX: "softmax", Scoring.SQRT_SOFTPLUS: "sqrtsoftplus"}
    with set_current_vllm_config(VllmConfig()):
        router = router_factory.create_fused_moe_router(
            *(kind.top_k, kind.experts, kind.renormalizes),
            *(kind.groups > 1, kind.groups, kind.top_groups),
            scoring_func=names.get(kind.scoring, "sigmoid"),
            routed_scaling_factor=kind.factor,
            e_score_correction_bias=biases,
        )
        return router.select_experts(logits, logits)


def assert_same(ours, expected):
    assert torch.equal(ours != 0, expected != 0)
    torch.testing.assert_close(ours, expected, rtol=2**-8, atol=0)


@pytest.mark.parametrize("tokens", [1, 11, full(32), full(64)])
@pytest.mark.parametrize(
    "name", ["softmax", "sigmoid", "grouped", *map(full, ("renormalised", "v3", "v4"))]
)
def test_tied_logits_choose_as_in_stock(device, name, tokens):
    kind, random = KINDS[name], torch.Generator().manual_seed(tokens)
    # So few values that every choice is among equals.
    logits = torch.randint(-2, 2, (tokens, kind.experts), generator=random)
    logits = logits.to(device, kind.logit)
    biases = (torch.randint(2, (kind.experts,), generator=random) / 8).to(device)
    biases = biases if kind.has_bias else None
    ours = shares(Router(kind, biases), tokens, device, logits=logits)
    assert_same(ours, stock(kind, logits, biases))


@pytest.mark.parametrize("tokens", [1, 11])
def test_padding_gets_no_expert_and_nan_stays_in_its_row(device, tokens):
    kind = KINDS["softmax"]
    logits = (
        torch.arange(60).remainder(7).expand(tokens, 60).to(device, BF16).contiguous()
    )
    expected = stock(kind, logits, None)
    is_padding = torch.arange(tokens, device=device) % 2 == 0
    logits[is_padding], expected[is_padding] = torch.nan, 0
    ours = shares(Router(kind), tokens, device, logits=logits, is_padding=is_padding)
    assert_same(ours, expected)


@pytest.mark.parametrize("tokens", [1, 43])
def test_vllms_own_routes_under_expert_parallelism(device, tokens):
    """Some are another rank's, unrouted or repeated. Expert 5 has every token."""
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(-1, 8, (tokens, 3), generator=random)
    ids[:, 0], ids[0] = 5, torch.tensor([5, 2, 5])
    weights = torch.randint(1, 16, (tokens, 3), generator=random) / 16
    expert_map = torch.tensor([-1, 0, -1, 1, -1, 2, -1, 3], dtype=torch.int32)
    everyones = torch.zeros(tokens, 9).scatter_add(1, ids + 1, weights)[:, 1:]
    weights[ids < 0] = torch.nan
    inputs = {"expert_ids": ids.to(device), "expert_weights": weights.to(device)}
    ours = shares(Router(GIVEN), tokens, device, expert_map.to(device), **inputs)
    assert_same(ours.cpu(), everyones[:, 1::2])


def test_logits_in_fp32_are_not_rounded_to_the_type_that_vllm_expects(device):
    """As Hunyuan's and Laguna's are. In BF16, these would all be equal."""
    kind = KINDS["renormalised"]
    logits = 1 + torch.arange(3.0 * kind.experts, device=device).view(3, -1) / 2**18
    for rows in (logits[:1], logits):
        ours = shares(Router(kind), len(rows), device, logits=rows)
        assert torch.allclose(ours, stock(kind, rows, None), rtol=2**-7)
        assert ours[:, -kind.top_k :].all()
