# SPDX-License-Identifier: Apache-2.0
"""In a short graph, DeepSeek-V3.2 and GLM-5 select what their indexer would."""

from types import SimpleNamespace

import pytest

from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.models.deepseek_v32.short_context import keeps_all_keys, select_all_keys
from vllm_overlay.suites.dsv4_indexer.step import NAME, Step, causal


def skips(step, metadata):
    indexer = SimpleNamespace(
        k_cache=step.layer.k_cache, topk_tokens=2048, topk_indices_buffer=step.indices
    )
    with set_forward_context(metadata, VllmConfig()):
        skipped = select_all_keys(indexer)
        assert keeps_all_keys(indexer) == skipped
    assert skipped or step.indices.eq(-2).all()
    return skipped


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_each_row_gets_its_own_keys_and_a_padded_one_none(device, rows):
    lengths = [causal(2048, rows, 1), causal(5, rows, 1), [0] * rows]
    step = Step(lengths, device, 2048, tokens_per_key=1)
    step.metadata[0].context_bound = 2048
    assert skips(step, {NAME: step.metadata[0]})
    assert step.error() == 0


@pytest.mark.parametrize("bound", [None, 2049])
def test_short_lengths_in_a_graph_for_longer_ones_are_scored(device, bound):
    step = Step([[8]], device, 2048, tokens_per_key=1)
    step.metadata[0].context_bound = bound
    assert not skips(step, {NAME: step.metadata[0]})


def test_the_profile_run_does_not_skip(device):
    assert not skips(Step([[8]], device, 2048), None)
