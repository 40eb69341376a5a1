# SPDX-License-Identifier: Apache-2.0
"""The arithmetic and the record of `bench serve`, which need no server."""

import json
import random

import pytest

from vllm_overlay.commands import cli
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness import results
from vllm_overlay.suites.serving import bench, first_token, shares, start
from vllm_overlay.suites.serving.arms import Setup
from vllm_overlay.suites.serving.client import Timing, summarise
from vllm_overlay.suites.serving.evidence import checked_spread
from vllm_overlay.suites.serving.record import Record

BOTH = ["stock", "overlay"]
ROW = {
    "area": "serve",
    "case": {"model": "m", "batch": 1},
    "gpu": "GPU",
    "stock_us": 2.0,
    "overlay_us": 1.0,
}


def test_time_per_token_leaves_out_the_wait_for_the_first():
    assert summarise([[1, 2, 3], [4, 7, 10]]) == Timing(0.6, 2.5e6, 2e6)


def routes(requests, experts):
    """Top-4 routes among the first `experts`, by request, layer and step."""
    generator = random.Random(0)
    return [
        [[generator.sample(range(experts), 4) for _ in range(16)] for _ in range(3)]
        for _ in range(requests)
    ]


def test_spread_routes_are_counted_and_crowded_ones_refused():
    assert checked_spread(routes(1, 64), 64) == 4
    assert checked_spread(routes(16, 64), 64) == pytest.approx(41.2, abs=1.5)
    with pytest.raises(OverlayError, match=r"touches 8\.0 experts where chance gives"):
        checked_spread(routes(16, 8), 64)


def test_a_row_is_saved_once_both_arms_are_timed(tmp_path):
    path = tmp_path / "rows.json"
    record = Record(path, "m", "GPU", "setup")
    record.add(4, {"stock": {"token_us": 2.0}})
    assert not path.exists()
    record.add(4, {"overlay": {"token_us": 1.0, "first_token_us": 9.0}})
    (row,) = results.load(path)
    assert (row.speedup, row.details["overlay"]) == (2, {"first_token_us": 9.0})


@pytest.mark.parametrize(
    ("identity", "lacking"),
    [
        (("m", "GPU", "setup"), [1]),
        (("other", "GPU", "setup"), [1, 4]),
        (("m", "other", "setup"), [1, 4]),
        (("m", "GPU", "other"), [1, 4]),
    ],
)
def test_only_the_same_measurement_resumes(tmp_path, identity, lacking):
    path = tmp_path / "rows.json"
    Record(path, "m", "GPU", "setup").add(4, {arm: {"token_us": 1.0} for arm in BOTH})
    assert Record(path, *identity).lacking("token_us", [1, 4], BOTH) == lacking


@pytest.mark.parametrize("text", ["", "\ufeff[\r\n" + json.dumps(ROW) + " \r\n]\r\n"])
def test_empty_files_and_rows_without_details_are_measured_anew(tmp_path, text):
    path = tmp_path / "rows.json"
    path.write_bytes(text.encode())
    assert Record(path, "m", "GPU", "setup").lacking("token_us", [1], BOTH) == [1]


@pytest.mark.parametrize(
    "content",
    [
        {},
        {"rows": []},
        [1],
        [ROW | {"case": []}],
        [ROW | {"stock_us": "2"}],
        [ROW | {"details": None}],
    ],
)
def test_another_kind_of_file_is_refused_and_kept(tmp_path, content):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps(content))
    with pytest.raises(OverlayError, match="does not hold a benchmark's rows"):
        Record(path, "m", "GPU", "setup")
    assert json.loads(path.read_text()) == content


def test_the_table_gives_each_arms_share_of_the_bandwidth():
    record = Record(None, "m", "GPU", "setup")
    common = {"tokens_per_second": 1, "first_token_us": 1, "moe_calls": {}}
    overlay = common | {"token_us": 2000, "floor_us": 800}
    record.add(1, {"stock": common | {"token_us": 4000}, "overlay": overlay})
    *_, stock, ours = bench._describe(record, [1]).splitlines()
    assert "| 20% " in stock
    assert "| 40% " in ours


def test_only_a_server_that_shares_the_gpu_has_a_fixed_cache(tmp_path):
    for shares_gpu in (True, False):
        setup = Setup("qwen3-30b", [], 1, tmp_path, shares_gpu)
        words = " ".join(setup._random_model(tmp_path))
        assert ("--kv-cache-memory-bytes" in words) == shares_gpu


@pytest.mark.parametrize(("gib", "sizes"), [(139, [3, 2]), (79, [1] * 5)])
def test_patches_are_measured_as_many_at_once_as_fit(monkeypatch, gib, sizes):
    shifts = []
    monkeypatch.setattr(shares, "require_gpu", lambda: "GPU")
    monkeypatch.setattr(shares, "free_memory", lambda: gib << 30)
    monkeypatch.setattr(shares, "measure", lambda *call: shifts.append(call[2]) or [])
    shares.bench("qwen3-30b", [], None)
    assert list(map(len, shifts)) == sizes
    monkeypatch.setattr(shares, "free_memory", lambda: 79 << 30)
    with pytest.raises(OverlayError, match="two servers of qwen3-30b-bf16 do not fit"):
        shares.bench("qwen3-30b-bf16", [], None)


def test_the_table_of_starts_gives_the_change_in_capacity():
    details = {"stock": {"kv_tokens": 2000}, "overlay": {"kv_tokens": 1990}}
    row = results.Row("start", {"model": "m", "cache": "warm"}, "G", 5e7, 6e7, details)
    assert "50.0 → 60.0" in start.describe([row])
    assert "2,000 → 1,990 (-0.50%)" in start.describe([row])


def test_one_slow_warm_start_does_not_decide_the_row(tmp_path, monkeypatch):
    order, times = [], iter([90, 99, 50, 63, 51, 52, 49, 51])

    def begin(_, arm):
        order.append(arm)
        return next(times), 2000 - len(order)

    monkeypatch.setattr(start, "require_gpu", lambda: "GPU")
    monkeypatch.setattr(start, "_start", begin)
    path = tmp_path / "rows.json"
    assert cli.main(["bench", "start", "qwen3-30b", "--json", str(path)]) == 0
    cold, warm = results.load(path)
    assert order == BOTH * 4
    assert (cold.case["cache"], cold.stock_us, cold.overlay_us) == ("cold", 90, 99)
    assert (warm.stock_us, warm.overlay_us) == (50, 52)
    assert warm.details["overlay"] == {"kv_tokens": 1992, "rounds_us": [63, 52, 51]}


@pytest.mark.parametrize(
    ("pairs", "ranks"), [(6, [1, 6]), (10, [2, 9]), (100, [40, 61])]
)
def test_the_first_tokens_interval_has_the_sign_tests_ranks(pairs, ranks):
    times = [{"stock": 3.0, "overlay": 3.0 * n} for n in range(pairs, 0, -1)]
    details = first_token.summarise("G", {}, times).details
    assert details == {"pairs": pairs, "ratio": (pairs + 1) / 2, "interval": ranks}


def test_neither_drift_nor_a_pause_hides_a_later_first_token():
    times = [{"stock": n * 1e3, "overlay": n * 1.01e3} for n in range(50, 150)]
    times[0]["stock"] = 1e6
    case = {"model": "m", "timed": "first token", "tokens": 8}
    table = first_token.describe([first_token.summarise("G", case, times)])
    assert "| +1.00% | +1.00% to +1.00% |" in table


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--pairs", "5"], "Use 6 or more"), ([], "two servers of v4-flash do not fit")],
)
def test_the_first_token_needs_pairs_and_room(monkeypatch, capsys, options, message):
    monkeypatch.setattr(first_token, "require_gpu", lambda: "GPU")
    monkeypatch.setattr(first_token, "free_memory", lambda: 79 << 30)
    assert cli.main(["bench", "first-token", "v4-flash", *options]) != 0
    assert message in capsys.readouterr().err


def test_deepseek_v4_gets_the_cache_that_vllm_asks_for_one_request(tmp_path):
    sizes = (Setup("v4-flash", [], n, tmp_path)._cache_bytes() for n in (1, 64))
    assert all(1.96 < size / 2**30 < 16 for size in sizes)
