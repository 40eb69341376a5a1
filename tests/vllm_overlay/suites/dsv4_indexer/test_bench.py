# SPDX-License-Identifier: Apache-2.0
import pytest

from vllm_overlay.commands import cli
from vllm_overlay.harness.results import Row
from vllm_overlay.suites.dsv4_indexer import bench as indexer


def test_the_plot_shows_the_time_per_key():
    rows = [
        Row("indexer", {"requests": 2, "rows_per_request": 6, "tokens": n}, "GPU", 8, 4)
        for n in (4000, 2000)
    ]
    stock, overlay = indexer.time_per_key(rows).axes[0].lines
    assert stock.get_xydata().tolist() == [[2000, 8], [4000, 4]]
    assert overlay.get_xydata().tolist() == [[2000, 4], [4000, 2]]


def test_a_bad_plot_file_is_refused_before_measuring(capsys):
    assert cli.main(["bench", "indexer", "--plot", "keys.doc"]) == 1
    assert "ends in .png" in capsys.readouterr().err


@pytest.mark.parametrize("batch", ["0x1", "2x", "x", "1x2x3", "one"])
def test_a_bad_batch_is_refused(capsys, batch):
    with pytest.raises(SystemExit):
        cli.main(["bench", "indexer", "--batch", batch])
    assert "not a whole number above 0" in capsys.readouterr().err
