# SPDX-License-Identifier: Apache-2.0
"""The tuner, on a fast path that doubles a vector. A call returns its own time."""

import math
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from tests.cards import beside_a_rank, set_clock
from vllm.config import VllmConfig
from vllm.overlay import store, tuner
from vllm.overlay.fast_path import FastPath
from vllm.overlay.reasons import Reason, Unsupported, predicate, refuse_if, unless
from vllm.overlay.tunable import Outputs, Tunable, by_kind, winner, winning_run

X = torch.arange(1.0, 13.0).view(3, 4)


@dataclass
class Doubles(Tunable):
    kind: str = "a vector"
    candidates: tuple = ("add", "shift")
    # By size: stock's, and each candidate's.
    times: dict = field(
        default_factory=lambda: {1: [9, 5, 4], 2: [9, 4, 5], 4: [9, 8.9, 10]}
    )
    stock: torch.Tensor = field(default_factory=lambda: 2 * X)
    ours: torch.Tensor = field(default_factory=lambda: 2 * X)
    library: str = "cuBLAS"
    outliers: int = 0
    route = "doubled"

    def __post_init__(self):
        self.sizes, self.timed, self.chosen = tuple(self.times), 0, {}

    def kernels(self):
        return ()

    def backend(self):
        return self.library

    def outputs(self):
        yield Outputs(2 * X, self.stock, [2 * X, self.ours], self.outliers)

    def arms(self, size):
        self.timed += 1
        return self.times[size]

    def attach(self, member, speedups):
        self.chosen[member] = speedups and [winner(n) for n in speedups.values()]
        return "doubled" if speedups and self.chosen[member] != [None] * 3 else None


BEST = [1, 0, None]


@pytest.fixture
def start(cache, monkeypatch):
    def run(tunable=None):
        run.path, tunable = FastPath("doubles", "Doubles"), tunable or Doubles()
        tuner.tune(run.path, lambda *_: [tunable], VllmConfig(), None)
        run.said = " ".join(map(str, run.path.decisions))
        return tunable.chosen.get(tunable.kind), tunable.timed

    set_clock(monkeypatch, lambda arms: [[each] * 3 for each in arms])
    return run


@pytest.mark.parametrize(("capability", "last"), [(90, 0), (100, None)])
def test_on_hopper_a_kernel_that_starts_early_wins_a_near_tie(
    start, pretend, capability, last
):
    pretend(capability)
    tunable = Doubles(times={1: [9, 11, 12], 2: [9, 9.2, 12], 4: [9, 9.2, 12]})
    tunable.overlaps = lambda size: size != 2
    assert start(tunable)[0] == [None, None, last]


def test_only_the_first_start_measures(start, cache, log):
    assert [start(), start()] == [(BEST, 3), (BEST, 0)]
    assert start.said == "Doubles for a vector: doubled."
    assert f"saved in {cache()[0]}" in log.text


@pytest.mark.parametrize(
    "change",
    [{"kind": "another"}, {"library": "CUTLASS"}, {"candidates": ("add", "fma")}],
)
def test_a_result_holds_only_for_what_was_timed(start, change):
    assert [start(), start(Doubles(**change))] == [(BEST, 3)] * 2


def test_nor_for_another_card_release_or_source(start, pretend, monkeypatch):
    assert start() == (BEST, 3)
    pretend(name="NVIDIA H20")
    assert start() == (BEST, 3)
    monkeypatch.setattr(store, "_versions", lambda: ["9.9"])
    assert start() == (BEST, 3)
    monkeypatch.setattr(store, "_digest", lambda _: "edited")
    assert start() == (BEST, 3)
    tuners = Path(tuner.__file__).parent
    monkeypatch.setattr(store, "_digest", lambda own: "edited" * (1 + (own == tuners)))
    assert start() == (BEST, 3)


def test_a_loss_is_saved_too_and_then_needs_no_check(start):
    losing = {"times": dict.fromkeys((1, 2, 4), (9, 9, 10))}
    assert start(Doubles(**losing)) == ([None] * 3, 3)
    assert start(Doubles(**losing, ours=None)) == ([None] * 3, 0)
    assert "stock, because it gains nothing on" in start.said


@pytest.mark.parametrize(
    ("ours", "is_shared", "expected"),
    [
        pytest.param([21, 60, 90], False, None, id="uneven rounds"),
        pytest.param([21, 21, 21], True, None, id="every round alike"),
        pytest.param([5, 60, 90], False, 0, id="a win all the same"),
        pytest.param([0, 0, 0], False, None, id="no time"),
        pytest.param([-1, -1, -1], False, None, id="less than no time"),
        pytest.param([math.nan] * 3, False, None, id="no number"),
    ],
)
def test_a_disturbed_timing_holds_for_one_start_and_is_not_saved(
    start, cache, log, monkeypatch, ours, is_shared, expected
):
    with monkeypatch.context() as disturbed:
        set_clock(disturbed, lambda _: [[20] * 3, ours, ours], is_shared)
        assert start()[0] == [expected] * 3
    assert not cache() and "not saved (other work on the GPU" in log.text
    assert start() == (BEST, 3) and cache()


@pytest.mark.parametrize(
    "damage",
    [
        *(lambda _, t=text: t for text in ("", "[{", "3", "[]", '{"speedups": 1}')),
        *(
            lambda text, n=n: text.replace("1.8", n)
            for n in ("0", "-3", "NaN", "Infinity", '"2"')
        ),
        lambda text: text.replace("1.8, ", ""),
        lambda text: text.replace('"4"', '"8"'),
        lambda _: "[" * 100_000,
    ],
)
def test_a_damaged_file_is_measured_again(start, cache, damage):
    start()
    whole = (path := cache()[0]).read_text()
    path.write_text(damage(whole))
    assert (start(), path.read_text()) == ((BEST, 3), whole)


def test_a_cache_that_cannot_be_written_only_costs_time(start, tmp_path, log):
    (tmp_path / "overlay").touch()
    assert start() == (BEST, 3)
    assert "Set VLLM_CACHE_ROOT to keep it" in log.text


def test_other_users_can_read_what_it_saves(start, cache):
    before = os.umask(0o022)
    try:
        start()
    finally:
        os.umask(before)
    assert cache()[0].stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"ours": 2.02 * X}, "further from FP32"),
        ({"ours": X * math.nan}, "further from FP32"),
        ({"stock": X}, "does not give what the weights' layout implies"),
        ({"ours": None}, "its trial failed (TypeError"),
    ],
)
def test_every_start_checks_each_candidate(start, fault, reason):
    assert start(Doubles(**fault)) == (None, 0)
    assert start() == (BEST, 3)
    assert start(Doubles(**fault)) == (None, 0) and reason in start.said


@pytest.mark.parametrize(("wrong", "expected"), [(1, BEST), (2, None)])
def test_only_so_many_tokens_may_fail(start, wrong, expected):
    ours = torch.cat([X[:wrong], 2 * X[wrong:]])
    assert start(Doubles(ours=ours, outliers=1))[0] == expected


def test_a_trial_takes_nothing_from_the_kv_cache_and_is_not_counted(
    start, allocator_peak, monkeypatch
):
    def checks(_):
        allocator_peak.reach(99)
        start.path.count("doubled")
        return iter(())

    monkeypatch.setattr("vllm.overlay.paths.fast_paths", lambda: [start.path])
    monkeypatch.setattr(Doubles, "checks", checks)
    assert start()[0] == BEST and not start.path.calls
    assert allocator_peak.as_vllm_sees_it() == allocator_peak.before


@pytest.mark.parametrize(
    ("theirs", "needs_every_rank", "expected"),
    [
        (
            {"a vector": {1: [1.8, 1.3], 2: [0.9, 0.9], 4: [2, 2]}},
            False,
            [0, None, None],
        ),
        ({"a vector": {2: [2, 2]}}, False, [None, 0, None]),
        ({"a vector": None}, False, None),
        (None, False, None),
        ({}, False, BEST),
        ({}, True, None),
    ],
)
def test_ranks_choose_one_candidate_that_wins_on_all(
    start, monkeypatch, theirs, needs_every_rank, expected
):
    beside_a_rank(monkeypatch, lambda _: theirs)
    monkeypatch.setattr(Doubles, "needs_every_rank", needs_every_rank)
    assert start()[0] == expected
    assert ("another rank does not run it" in start.said) == (expected is None)


@pytest.mark.parametrize("error", [Unsupported("no"), KeyError()])
def test_a_rank_with_no_offer_still_answers_the_others(monkeypatch, error):
    def offer(*_):
        raise error

    sent, path = [], FastPath("", "")
    monkeypatch.setattr(
        tuner, "of_all_ranks", lambda own: sent.append(own) or [own, ({}, True)]
    )
    # Another rank's layouts can change, so this one has to join that check too.
    assert tuner.tune(path, offer, None, None)() == []
    assert sent == [(None, False)] and [each.on for each in path.decisions] == [False]


def test_a_layer_that_cannot_be_read_stops_nothing():
    def recognise(n):
        refuse_if(n == 1, Reason("it is one", "Take two."))
        return 4 // n % 2, n

    path = FastPath("", "Path")
    assert by_kind(path, [0, 1, 2, 3, 4], recognise) == {0: [2], 1: [3, 4]}
    zero, one = path.decisions
    assert zero.reason.startswith("it cannot read the layer (ZeroDivisionError")
    assert (str(one), one.advice) == (
        "Path for some layers: stock, because it is one.",
        "Take two.",
    )


def test_advice_survives_other_predicates_and_the_way_to_another_rank():
    inner = predicate(lambda: iter([(False, "no"), (True, "it rains", "Wait.")]))
    reason = pickle.loads(pickle.dumps(predicate(lambda: iter([unless(inner())]))()))
    assert (reason, reason.advice) == ("it rains", "Wait.")


def test_the_longest_run_of_wins_counts():
    assert winning_run({1: 2.0, 2: 1.5, 4: 1.03, 8: 1.01, 16: 1.2}) == range(1, 5)
    assert not winning_run({1: 1.01, 2: math.nan})
