# SPDX-License-Identifier: Apache-2.0
import pytest

from tests.sandbox import ROOT
from vllm_overlay.commands import report
from vllm_overlay.harness import gains, results
from vllm_overlay.suites.serving.figures import draw


@pytest.mark.parametrize("page", report.PAGES)
def test_the_docs_show_the_recorded_figures(page):
    text = (ROOT / page).read_text()
    assert "<!-- table: " in text
    assert report.render(page, ROOT) == text, (
        "run python -m vllm_overlay.commands.report"
    )


def test_explain_quotes_the_recorded_figures():
    assert report.measured_gains(report.recorded(ROOT)) == gains.FILE.read_bytes(), (
        "run python -m vllm_overlay.commands.report"
    )


def test_the_plot_follows_the_rows():
    rows = report.recorded(ROOT)
    assert draw(rows).startswith(b"\x89PNG")
    assert draw(rows) != draw([r for r in rows if r.case.get("model") != "qwen3-30b"])


def test_rows_survive_saving(tmp_path):
    rows = [results.Row("moe", {"shape": "a", "m": 1}, "GPU", 3.0, 1.5)]
    results.save(tmp_path / "rows.json", rows)
    assert results.load(tmp_path / "rows.json") == rows
    assert [path.name for path in tmp_path.iterdir()] == ["rows.json"]
