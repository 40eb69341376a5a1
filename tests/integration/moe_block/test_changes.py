# SPDX-License-Identifier: Apache-2.0
"""The block stands in for no part with a hook, a wrapper, a transform or a recorder."""

import json

import pytest

from tests.integration.moe_block.loading import run_module
from tests.marks import needs_block

pytestmark = needs_block
EVERYTHING = ["experts", "gate", "top-k", "shared"]
# By what is changed, the parts that a block may still take if that is so at the start.
LEFT = {
    ("gate hook", "gate pre-hook", "gate forward", "gate class"): (
        ["experts", "top-k", "shared"]
    ),
    ("router", "router class", "router recorder"): ["experts", "shared"],
    ("shared hook", "shared activation", "shared method", "shared gate"): (
        ["experts", "gate", "top-k"]
    ),
    ("experts", "experts method", "experts backend", "experts stage"): [],
    ("every module",): [],
}
DECLINED = {"served": False, "ran": True, "served afterwards": True}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("changes") / "results.json"
    run_module("tests.integration.moe_block.changes", path)
    found = json.loads(path.read_text())

    def of(case):
        assert not isinstance(found[case], str), found[case]
        return found[case]

    return of


@pytest.mark.parametrize(
    ("change", "parts"), [(n, parts) for names, parts in LEFT.items() for n in names]
)
def test_what_stock_would_call_is_called(results, change, parts):
    assert results("hooks")[change] == DECLINED | {"at a start": parts}


@pytest.mark.parametrize("setting", ["renormalize", "top_k"])
def test_a_changed_setting_of_the_router_leaves_the_call_to_stock(results, setting):
    found = results("hooks")[setting]
    assert (found["served"], found["served afterwards"]) == (False, True)


def test_changes_to_what_it_does_not_stand_in_for_leave_it_on(results):
    found = results("hooks")
    assert found["unchanged"] == EVERYTHING
    assert found["served"] and found["served beside others"]


def test_a_backend_that_routes_for_itself_records_its_routes(results):
    assert results("monolithic") == DECLINED | {"at a start": []}


def test_a_rotation_in_a_later_layer_leaves_its_shared_expert_to_vllm(results):
    assert results("rotation") == [EVERYTHING, ["experts", "gate", "top-k"]]


def test_a_start_compares_every_layer_with_stock(results):
    assert results("later_layer") == [True, False]
