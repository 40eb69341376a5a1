# SPDX-License-Identifier: Apache-2.0
import pytest

from vllm_overlay.harness import benchmark, results

ROWS = [
    results.Row("linear", {"shape": "wide", "m": 1}, "GPU", 9, 1, {"floor_us": 0.5}),
    results.Row("linear", {"shape": "narrow", "m": 2}, "GPU", 9, 2, {"path": "gemv"}),
]


def test_the_table_has_a_line_for_each_row_with_its_details():
    lines = benchmark.listing(ROWS).splitlines()
    header, _, wide, narrow = (
        [n.strip() for n in each.split("|")[1:-1]] for each in lines
    )
    assert header == ["shape", "m", "stock → overlay", "speed-up", "floor_us", "path"]
    assert wide == ["wide", "1", "9.00 → 1.00", "9.00x", "0.5", ""]
    assert narrow == ["narrow", "2", "9.00 → 2.00", "4.50x", "", "gemv"]


def test_an_interrupted_run_keeps_its_rows(tmp_path, monkeypatch):
    def measure(_):
        yield ROWS[0]
        raise KeyboardInterrupt

    monkeypatch.setattr(benchmark, "require_gpu", lambda: "GPU")
    with pytest.raises(KeyboardInterrupt):
        benchmark.run("moe-dispatch", tmp_path / "rows.json", measure, "")
    assert results.load(tmp_path / "rows.json") == ROWS[:1]
