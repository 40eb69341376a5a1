# SPDX-License-Identifier: Apache-2.0
"""Step graphs draw what stock draws, and call what stock calls, on every rank."""

from dataclasses import replace

import pytest

from tests.integration.step_graphs.cases import play
from tests.integration.step_graphs.test_exact import CASES
from tests.integration.step_graphs.trainer import DRAWS, FIRST_BANNED, TOKENS
from tests.marks import needs_patch

pytestmark = needs_patch("step-graphs")
TWO = CASES["tensor-parallel"]
ENGINES = {
    "cpu": replace(CASES["cpu"], options=CASES["cpu"].options | TWO.options, events=()),
    "one rank": replace(TWO, options={}),
    "two ranks": TWO,
}
# All but the first token come from decode steps.
STEPS = TOKENS - 1
ON_THE_MODEL = ("compute_logits", "its class", "a hook")
OF_THE_HEAD = ("the head's scale", "the head's weights")
BANNING = (*ON_THE_MODEL, "the sampler", "a processor")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(n, marks=() if n == "cpu" else pytest.mark.gpu) for n in ENGINES
    ],
)
def ranks(request, tmp_path_factory):
    return play(
        tmp_path_factory.mktemp("trainer"),
        ENGINES[request.param],
        script="step_graphs.trainer",
    )


def stocks_top_p(ranks):
    return ranks[0]["draws"]["top-p"][0]["tokens"]


@pytest.mark.parametrize("name", DRAWS)
def test_a_request_without_a_seed_gets_stocks_tokens(ranks, name):
    for rank in ranks:
        off, on = rank["draws"][name]
        assert on["tokens"] == off["tokens"]
        assert on["calls"]["sampling"] >= STEPS - 1


def test_so_does_one_that_draws_from_a_shortlist(ranks):
    for rank in ranks:
        assert all(on["tokens"] == off["tokens"] for off, on in rank["shortlists"])
        first, *others = (on["calls"].get("shortlist") for _, on in rank["shortlists"])
        assert first >= STEPS - 1 and not any(others)


def test_a_wrapper_on_flashinfers_draw_sees_the_whole_vocabulary(ranks):
    for rank in ranks:
        off, on = rank["wrapped draw"]
        assert (on["tokens"], on["ran"]) == (off["tokens"], off["ran"])
        assert max(map(max, on["tokens"])) < FIRST_BANNED
        assert on["calls"]["sampling"] >= STEPS - 1 and "shortlist" not in on["calls"]


def test_a_rank_that_has_drawn_from_numpy_agrees_with_the_others(ranks):
    for rank in ranks:
        assert rank["own numpy"]["tokens"] == stocks_top_p(ranks)


def test_replicas_with_other_histories_draw_other_tokens(ranks):
    first, second = (each["tokens"][0][1:] for each in ranks[0]["histories"])
    assert first != second


def test_a_failed_capture_turns_them_off_on_every_rank(ranks):
    for rank in ranks:
        assert rank["failed capture"]["calls"] == {}
        assert rank["failed capture"]["tokens"] == stocks_top_p(ranks)


def test_a_wrapper_on_one_ranks_sampler_runs_and_changes_no_token(ranks):
    for when in ("one rank's wrapper", "wrapped at the start"):
        assert ranks[-1][when]["ran"] == TOKENS
        assert all(rank[when]["tokens"] == stocks_top_p(ranks) for rank in ranks)
    for rank in ranks:
        calls = rank["wrapped at the start"]["calls"]
        assert calls["inputs"] == calls["stock sampling"] == STEPS


def test_a_change_after_the_start_has_the_effect_that_it_has_on_stock(ranks):
    unchanged = ranks[0]["unchanged"]["tokens"]
    assert max(unchanged[0]) >= FIRST_BANNED
    for name, (off, on) in ranks[0]["changes"].items():
        assert (on["tokens"], on["ran"]) == (off["tokens"], off["ran"]), name
        assert on["tokens"] != unchanged if name in OF_THE_HEAD else on["ran"] >= TOKENS
        assert name not in BANNING or max(on["tokens"][0]) < FIRST_BANNED


def test_they_go_on_beside_a_changed_model_and_come_back_after_other_changes(ranks):
    for name in (*ON_THE_MODEL, *OF_THE_HEAD):
        assert ranks[0]["changes"][name][1]["calls"]["sampling"] == STEPS
    assert ranks[0]["undone"] == ranks[0]["unchanged"]
    assert ranks[0]["undone"]["calls"]["sampling"] == STEPS
