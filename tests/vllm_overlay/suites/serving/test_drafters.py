# SPDX-License-Identifier: Apache-2.0
"""The built-in models that speculate."""

import json

import pytest
import torch

from tests.marks import needs_patch
from vllm.v1.worker.gpu.spec_decode.eagle.utils import _should_share
from vllm_overlay.commands.explain import explanation
from vllm_overlay.harness.absent.cards import CARDS
from vllm_overlay.harness.random_weights import RandomLoader
from vllm_overlay.suites.serving.arms import Setup
from vllm_overlay.suites.serving.drafters import DRAFTERS

OPTION = "--speculative-config="


def command(name, directory, tuned=False):
    return Setup(name, [], 1, directory)._random_model(directory, tuned)


@pytest.mark.parametrize("name", DRAFTERS)
def test_arms_accept_alike_and_only_tuned_stock_quantises_a_shared_head(tmp_path, name):
    usual, tuned = (
        json.loads(word.removeprefix(OPTION))
        for each in (False, True)
        for word in command(name, tmp_path, each)
        if word.startswith(OPTION)
    )
    assert (
        1 < usual["synthetic_acceptance_length"] < 1 + usual["num_speculative_tokens"]
    )
    assert tuned.pop("draft_lm_head_quantization", None) == (
        "fp8" if "mtp" in name else None
    )
    assert usual == tuned


def test_a_drafter_with_a_smaller_vocabulary_keeps_its_own_head():
    drafter, target = torch.nn.Linear(2, 3), torch.nn.Linear(2, 5)
    for ids, is_shared in (None, True), (torch.zeros(3), False):
        drafter.draft_id_to_target_id = ids
        RandomLoader.load_weights(None, drafter, None)
        assert _should_share(drafter, "has_own_lm_head", drafter, target) == is_shared


@needs_patch("prefill-graphs")
@pytest.mark.full
@pytest.mark.parametrize("name", DRAFTERS)
def test_vllm_builds_each_with_both_kinds_of_graphs(tmp_path, name):
    model, *words = command(name, tmp_path)
    options = [w for w in words if w.startswith((OPTION, "--kv-cache-dtype"))]
    found = explanation(model, CARDS["H200"], None, options)
    active = {each["name"] for each in found["patches"] if each["active"]}
    assert {"step-graphs", "prefill-graphs"} <= active
