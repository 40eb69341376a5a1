# SPDX-License-Identifier: Apache-2.0
"""The fused block's table, and what a start does with and without an entry."""

import json
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch

from tests.cards import beside_a_rank, set_clock
from tests.marks import has_block
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.dispatch import table
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.overlay import tuner
from vllm.overlay.paths import moe_dispatch
from vllm.overlay.paths.moe_dispatch import PATH
from vllm.overlay.reasons import Unsupported
from vllm_overlay.harness.cpu_cuda import h200
from vllm_overlay.suites.moe_dispatch import table_file

if not has_block():
    pytest.skip("this vLLM has no fused block", allow_module_level=True)

from vllm.model_executor.layers.fused_moe.dispatch.block import router, start, tuning

CARD = "NVIDIA H20"
KEY = table.BlockKey("int4", MoEShape(128, 768, 2048, 8), 1)
SPEEDUPS = {1: 2.0, 2: 1.5, 4: 1.03, 8: 1.01, 16: 1.2, 24: 1, 32: 1, 48: 1, 64: 1}


@dataclass(frozen=True)
class Kind:
    format: str = KEY.format
    shape: MoEShape = KEY.shape


class Unloaded(tuning.Blocks):
    """With no weights. `timed` has an item for each size that was timed."""

    timed: ClassVar = []
    kernels = checks = backend = tuple

    def why_not_member(self, _):
        return None

    def arms(self, size):
        self.timed.append(size)
        # On other GPUs, the second tiling is best for one token, and the third for 8.
        ours = [1, 0.5 if size == 1 else 2, 0.8 if 1 < size <= 8 else 2]
        times = SPEEDUPS[size], *(ours[n] for n in self.candidates)
        return [[1000 * each] for each in times]


@pytest.mark.parametrize(
    ("drafts", "more"), [(0, set()), (2, {3}), (40, {41}), (70, set())]
)
def test_one_requests_step_is_among_the_timed_sizes(drafts, more):
    runner = SimpleNamespace(layer_name="first")
    block = SimpleNamespace(kind=Kind(), runner=runner, device=h200())
    assert Unloaded([block], drafts).sizes == tuple(sorted({*SPEEDUPS, *more}))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_OVERLAY_MOE_TABLES", str(tmp_path / "my tables"))
    (tmp_path / "my tables").mkdir()
    return tmp_path / "my tables/dispatch2-NVIDIA_H20.json"


@pytest.fixture
def sizes(path, cache, pretend, monkeypatch):
    """A start on a card that is absent. It gives each layer's sizes."""

    def start_once(names="a"):
        table.load_table.cache_clear()
        config = SimpleNamespace(ep_size=1)
        runners = [SimpleNamespace(moe_config=config, layer_name=n) for n in names]

        def offer(_config, _model, device):
            blocks = [
                SimpleNamespace(kind=Kind(), runner=n, device=device) for n in runners
            ]
            return [Unloaded(blocks)]

        tuner.tune(PATH, offer, VllmConfig(), None)
        start_once.block = runners[0].block
        found = [each.block.sizes if each.block else range(0) for each in runners]
        return found if len(found) > 1 else found[0]

    pretend(name=CARD)
    set_clock(monkeypatch, lambda arms: arms)
    Unloaded.timed.clear()
    PATH.decisions.clear()
    return start_once


def save(path, speedups, key=KEY):
    table_file.save_block(path.parent, CARD, key, speedups)
    table.load_table.cache_clear()


def said(words):
    return any(words in str(each) for each in PATH.decisions)


def test_only_the_first_start_measures_and_it_writes_no_table(sizes, path):
    assert sizes() == sizes() == range(1, 5)
    assert Unloaded.timed == list(SPEEDUPS) and not path.exists()
    assert said("fused block from M=1 to M=4")


@pytest.mark.parametrize("edges", [(2, 8), (3, 11), (5, 5), (1, 99)])
def test_a_table_comes_before_a_starts_timing(sizes, path, edges):
    sizes()
    save(path, dict.fromkeys(edges, 2))
    assert sizes() == range(edges[0], min(edges[1], 64) + 1)


def test_other_gpus_get_each_capacitys_best_tiling(sizes, path, pretend):
    pretend(89, name=CARD)
    best = {1: 1, 8: 2, 16: 0, 64: 0}
    assert sizes() == range(1, 17) and sizes.block.choices == best
    save(path, {1: 2, 5: 2})
    assert sizes() == range(1, 6) and sizes.block.choices == best


def test_with_no_timings_a_table_gets_the_first_tiling(sizes, path, pretend):
    pretend(89, name=CARD)
    save(path, {1: 2, 5: 2})
    assert sizes() == range(1, 6) and not any(sizes.block.choices.values())


def test_a_tables_loss_holds_too(sizes, path):
    save(path, {1: 0.9})
    assert not sizes() and not Unloaded.timed and said("it gains nothing")


@pytest.mark.parametrize("speedup", [0, -2.5, math.inf, math.nan])
def test_an_entry_from_an_impossible_timing_is_measured_again(sizes, path, speedup):
    save(path, {1: speedup, 32: 2})
    assert sizes() == sizes() == range(1, 5)
    assert Unloaded.timed == list(SPEEDUPS)


@pytest.mark.parametrize("off", ["0", "off", " False "])
def test_calibration_can_be_turned_off(sizes, path, monkeypatch, off):
    monkeypatch.setenv("VLLM_OVERLAY_MOE_CALIBRATE", off)
    assert not sizes() and said("not calibrated for NVIDIA H20")
    save(path, {2: 2, 8: 2})
    assert sizes() == range(2, 9) and not Unloaded.timed


@pytest.mark.parametrize(
    "text",
    ["{", "[]", json.dumps({"version": 3, "device": CARD, "entries": []})],
)
def test_an_unusable_table_is_left_as_it_is(sizes, path, text):
    path.write_text(text)
    assert sizes() == range(1, 5)
    assert path.read_text() == text and said("damaged or foreign")


def test_an_entry_from_another_release_is_used_and_marked(sizes, path, log):
    save(path, {1: 2, 16: 2})
    contents = json.loads(path.read_text())
    contents["entries"][0]["measured_with"]["triton"] = "3.1.0"
    path.write_text(json.dumps(contents, indent=1), "utf-8-sig", newline="\r\n")
    assert sizes() == range(1, 17) and not Unloaded.timed
    assert "entry is from triton 3.1.0" in log.text


def test_commands_save_at_once_and_keys_stay_apart(path):
    keys = [
        replace(KEY, format=name, expert_parallel_size=n)
        for name in ("int4", "bf16")
        for n in (1, 2, 4, 8)
    ]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: save(path, {n + 1: 2}, keys[n]), range(8)))
    assert [table.find_block(CARD, key).sizes[-1] for key in keys] == list(range(1, 9))


def test_saving_follows_a_link_and_leaves_files_readable(path, tmp_path):
    path.symlink_to(shared := tmp_path / "shared.json")
    before = os.umask(0o022)
    try:
        save(path, SPEEDUPS)
    finally:
        os.umask(before)
    assert path.is_symlink() and shared.stat().st_mode & 0o777 == 0o644
    shared.chmod(0o664)
    save(path, SPEEDUPS)
    assert shared.stat().st_mode & 0o777 == 0o664


def test_saving_changes_nothing_that_version_1_or_the_ranks_compare(path):
    digest = moe_dispatch._tables_digest()
    save(path, SPEEDUPS)
    assert moe_dispatch._tables_digest() == digest
    assert table.load_table(path.parent, CARD) == {}


def test_ranks_settle_on_the_sizes_that_all_of_them_have(sizes, monkeypatch):
    beside_a_rank(monkeypatch, lambda own: {"a": own["a"] | {1: [0.9]}, "b": None})
    assert sizes("abc") == [range(2, 5), range(0), range(0)]


def test_another_platform_imports_no_kernel(pretend, monkeypatch):
    layers = {"layer": MoERunner.__new__(MoERunner)}
    compilation = SimpleNamespace(static_forward_context=layers)
    config = SimpleNamespace(compilation_config=compilation, parallel_config=None)
    pretend(0)
    monkeypatch.setitem(sys.modules, tuning.__name__, None)
    assert tuner.offered(PATH, start.offer, config, None) is None
    assert said("no fused block, because it needs an NVIDIA GPU")


def test_a_quantised_router_is_left_to_vllm():
    gate = ReplicatedLinear.__new__(ReplicatedLinear)
    torch.nn.Module.__init__(gate)
    gate.qweight = torch.zeros(8, 16, dtype=torch.int32)  # As GPTQ and AWQ name it.
    with pytest.raises(Unsupported, match="packed"):
        router.gate_weights(gate, torch.float16, 16)


def test_a_layer_that_cannot_be_read_gets_no_block_and_stops_nothing():
    assert tuning.find_blocks([object()], None) == []
    assert said("no fused block, because it cannot read the layer (AttributeError")
