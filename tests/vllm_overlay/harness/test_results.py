# SPDX-License-Identifier: Apache-2.0
"""Several benchmarks share one `--json` file."""

from vllm_overlay.commands import cli
from vllm_overlay.harness import results


def row(area, us):
    return results.Row(area, {"m": 1}, None, us, 1)


def test_a_run_replaces_only_its_own_areas_rows(tmp_path):
    file = tmp_path / "rows.json"
    for rows in ([row("moe", 2)], [row("mhc", 3)], [], [row("mhc", 4), row("mhc", 5)]):
        results.save(file, rows)
    assert results.load(file) == [row("moe", 2), row("mhc", 4), row("mhc", 5)]


def test_a_file_of_other_contents_is_refused_before_the_run(tmp_path, capsys):
    (file := tmp_path / "notes.json").write_text('{"mine": 1}')
    assert cli.main(["bench", "import", "--json", str(file)]) == 1
    assert "does not hold a benchmark's rows" in capsys.readouterr().err
    assert file.read_text() == '{"mine": 1}'
