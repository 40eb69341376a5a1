# SPDX-License-Identifier: Apache-2.0
"""The arithmetic and the record of `bench serve`, which need no server."""

import json
import random

import pytest

from vllm_overlay.commands import cli
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness import results
from vllm_overlay.harness.profiling import Trace
from vllm_overlay.suites.serving import bench, shares, start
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


def record(path, gpu="GPU", setup="setup"):
    return Record(path, "serve", gpu, setup, "token_us")


def case(batch, model="m"):
    return {"model": model, "batch": batch}


def test_a_row_is_saved_once_both_arms_are_timed(tmp_path):
    path = tmp_path / "rows.json"
    saved = record(path)
    saved.add(case(4), {"stock": {"token_us": 2.0}})
    assert not path.exists()
    saved.add(case(4), {"overlay": {"token_us": 1.0, "first_token_us": 9.0}})
    (row,) = results.load(path)
    assert (row.speedup, row.details["overlay"]) == (2, {"first_token_us": 9.0})

    assert record(path).lacking([case(4)], ["tuned"])
    record(path).add(case(4), {"tuned": {"token_us": 1.5}})
    assert not record(path).lacking([case(4)], [*BOTH, "tuned"])
    assert results.load(path)[0].details == row.details | {"tuned": {"token_us": 1.5}}


@pytest.mark.parametrize(
    ("model", "identity", "resumes"),
    [
        ("m", {}, True),
        ("other", {}, False),
        ("m", {"gpu": "other"}, False),
        ("m", {"setup": "other"}, False),
    ],
)
def test_only_the_same_measurement_resumes(tmp_path, model, identity, resumes):
    path, cases = tmp_path / "rows.json", [case(1, model), case(4, model)]
    record(path).add(case(4), {arm: {"token_us": 1.0} for arm in BOTH})
    assert record(path, **identity).lacking(cases, BOTH) == cases[: 2 - resumes]


@pytest.mark.parametrize("text", ["", "\ufeff[\r\n" + json.dumps(ROW) + " \r\n]\r\n"])
def test_empty_files_and_rows_without_details_are_measured_anew(tmp_path, text):
    path = tmp_path / "rows.json"
    path.write_bytes(text.encode())
    assert record(path).lacking([case(1)], BOTH) == [case(1)]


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
        record(path)
    assert json.loads(path.read_text()) == content


def test_the_table_gives_each_arms_share_of_the_bandwidth():
    saved = record(None)
    common = {"tokens_per_second": 1, "first_token_us": 1, "moe_calls": {}}
    overlay = common | {"token_us": 2000, "floor_us": 800}
    saved.add(case(1), {"stock": common | {"token_us": 4000}, "overlay": overlay})
    *_, stock, ours = bench._describe(saved, [case(1)]).splitlines()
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
    shares.bench("qwen3-30b", [], None, list(shares.WITHOUT)[:5])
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


def test_the_gpus_time_counts_overlapping_kernels_once_and_takes_the_least_rank():
    def rank(*spans):
        return [{"ts": start, "dur": end - start} for start, end in spans]

    alone = rank((20, 22), (0, 10), (2, 4), (8, 13))
    assert Trace([alone]).busy_us() == 15
    assert Trace([rank((0, 22)), alone]).busy_us() == 15


@pytest.mark.parametrize(
    ("model", "gib", "sizes"),
    [
        ("gpt-oss-20b", 139, [3]),
        ("qwen3.5-35b", 110, [2, 1]),
        ("v4-flash", 79, [1] * 3),
        ("mine", 139, [1] * 3),
    ],
)
def test_as_many_arms_run_at_once_as_fit(tmp_path, model, gib, sizes):
    setup = Setup(model, [], 16, tmp_path, as_deployed=True)
    assert list(map(len, setup.shifts(gib << 30, [*BOTH, "tuned"]))) == sizes


def test_deepseek_v4_gets_the_cache_that_vllm_asks_for_one_request(tmp_path):
    sizes = (Setup("v4-flash", [], n, tmp_path)._cache_bytes() for n in (1, 64))
    assert all(1.96 < size / 2**30 < 16 for size in sizes)
