# SPDX-License-Identifier: Apache-2.0
"""What `bench portable` makes of its timings. The GPU and its engines are absent."""

from contextlib import nullcontext

import pytest

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness import benchmark, results
from vllm_overlay.suites.dsv4_portable import bench as portable


class Engine:
    def __init__(self, busy, elapsed, routes):
        self.answers = {"time_prefill_busy": busy, "time_prefill": elapsed}
        self.routes, self.prompts = routes, []

    def __call__(self, method, prompt=None):
        if method == "routes":
            return self.routes
        self.prompts.append(prompt)
        return self.answers[method]


@pytest.fixture
def engines(monkeypatch):
    pair = [Engine(100.0, 200.0, {}), Engine(250.0, 300.0, {"tiled": 21})]
    monkeypatch.setattr(benchmark, "require_gpu", lambda: "GPU")
    monkeypatch.setattr(portable, "architecture", lambda: "sm_90")
    monkeypatch.setattr(portable, "engine_pair", lambda *_, **__: nullcontext(pair))
    monkeypatch.setattr(portable, "time_decode", lambda *_, **__: (10.0, 11.0, None))
    return pair


def test_a_prefill_row_has_the_gpus_time_and_the_elapsed(engines, tmp_path, capsys):
    portable.bench(tmp_path / "rows.json")
    rows = results.load(tmp_path / "rows.json")
    assert len(results.select(rows, "portable", phase="decode")) == len(portable.DECODE)
    (row,) = results.select(rows, "portable", phase="prefill", tokens=131072)
    assert (row.stock_us, row.overlay_us) == (100, 250)
    assert row.details == {"elapsed": {"stock_us": 200, "overlay_us": 300}}
    assert "| 2.50x   | 1.50x " in capsys.readouterr().out


def test_both_engines_get_the_same_prompts_and_none_shares_a_prefix(engines):
    portable.bench(None)
    stock, ours = (engine.prompts for engine in engines)
    assert stock == ours
    assert len({tuple(prompt[:16]) for prompt in stock}) == 2 * len(portable.PREFILL)


def test_rows_of_another_route_are_not_saved(engines, tmp_path):
    engines[1].routes = {"fused": 21}
    with pytest.raises(OverlayError, match="did not take the portable path"):
        portable.bench(tmp_path / "rows.json")
    assert not (tmp_path / "rows.json").exists()
