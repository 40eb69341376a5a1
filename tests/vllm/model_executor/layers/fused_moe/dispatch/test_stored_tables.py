# SPDX-License-Identifier: Apache-2.0
"""Tables that earlier releases wrote open whole. Each directory names its commit."""

import json
import shutil
from pathlib import Path

import pytest

from vllm.model_executor.layers.fused_moe.dispatch import table
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm_overlay.suites.moe_dispatch import table_file

CARD = "NVIDIA H20"
SMALL, LARGE, NEW = (MoEShape(n, 768, 2048, 8) for n in (64, 128, 256))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    def copy(commit):
        shutil.copytree(Path(__file__).with_name("stored") / commit, tmp_path / commit)
        monkeypatch.setenv("VLLM_OVERLAY_MOE_TABLES", str(tmp_path / commit))
        return tmp_path / commit

    return copy


def entries(path):
    return json.loads(path.read_text())["entries"]


@pytest.mark.parametrize("commit", ["0822e0b", "f3f083f"])
def test_version_1(stored, commit):
    before = entries(table.table_path(directory := stored(commit), CARD))
    assert table.find_window(CARD, SMALL) == table.Window(2, 5)
    assert table.find_window(CARD, LARGE) == table.Window(0, 1, range(4096, 16385))
    path = table_file.save(directory, CARD, NEW, table.Window(1, 1))
    assert entries(path)[:-1] == before


def test_version_2(stored):
    before = entries(table.table_path(directory := stored("f3f083f"), CARD, 2))
    assert table.find_block(CARD, table.BlockKey("int4", LARGE, 1)).sizes == range(
        1, 17
    )
    assert table.find_block(CARD, table.BlockKey("bf16", SMALL, 2)).sizes == range(0)
    path = table_file.save_block(
        directory, CARD, table.BlockKey("int4", NEW, 1), {1: 2}
    )
    assert entries(path)[:-1] == before
