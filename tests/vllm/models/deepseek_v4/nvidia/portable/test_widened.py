# SPDX-License-Identifier: Apache-2.0
"""Attention on widened keys, against FP32 and against the Ampere kernel."""

import pytest
import torch

from vllm.models.deepseek_v4.nvidia.portable import attention
from vllm.models.deepseek_v4.nvidia.portable.attention_trial import AttentionTrial
from vllm.models.deepseek_v4.nvidia.portable.widened import WidenedAttention

# BF16 rounds the softmax's shares, and the output.
TOLERANCE = 5e-3


def make_case(device, heads, ratio, *sizes, **options):
    torch.manual_seed(0)
    layer = WidenedAttention(heads, 128, ratio, 48 if ratio == 4 else 0)
    with torch.device(device):
        return AttentionTrial(layer, *sizes, **options, filler=0xFF)


def error(output, expected):
    """Of the worst token."""
    difference = (output.float() - expected.float()).norm(dim=(1, 2))
    return (difference / expected.float().norm(dim=(1, 2))).max()


@pytest.mark.parametrize(
    ("heads", "ratio", "length", "tokens"),
    [
        (8, 1, 130, 4),  # The window fills.
        (16, 4, 3, 3),  # No compressed key yet.
        (24, 4, 198, 9),  # From fewer keys than are selected to more.
        (64, 4, 1030, 2),
        (32, 128, 4225, 3),  # A new key starts a step of the loop.
    ],
)
def test_it_matches_fp32(device, heads, ratio, length, tokens):
    case = make_case(device, heads, ratio, length, tokens)
    assert error(case.widened(), case.exact()) < TOLERANCE


def test_the_hosts_length_may_be_too_long(device):
    case = make_case(device, 16, 4, 300, 2)
    assert torch.equal(case.widened(max_length=310), case.widened())


def test_other_keys_fail_the_comparison(device):
    case = make_case(device, 16, 4, 300, 2)
    others = case.request.selected.flip(0)
    assert error(case.widened(selected=others), case.exact()) > 10 * TOLERANCE


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(device):
    case = make_case(device, 16, 1, 192, 192, block_stride=9 << 27)
    assert error(case.widened(), case.exact()) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "ratio"), [(64, 4), (8, 128)])
def test_it_matches_the_ampere_kernel(device, heads, ratio):
    case = make_case(device, heads, ratio, 3000, 300)
    assert error(case.widened(), case.sparse()) < TOLERANCE


def test_long_prefills_run_alone_and_short_ones_together():
    assert list(attention.prefill_runs([3, 255, 256, 900, 7, 300, 0])) == [
        (slice(0, 258), None),
        (slice(258, 514), 2),
        (slice(514, 1414), 3),
        (slice(1414, 1421), None),
        (slice(1421, 1721), 5),
    ]
