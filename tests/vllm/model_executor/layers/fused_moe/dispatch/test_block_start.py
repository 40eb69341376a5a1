# SPDX-License-Identifier: Apache-2.0
"""The fused block's table, and what a start does with and without an entry."""

import json
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.marks import has_block
from vllm.model_executor.layers.fused_moe.dispatch import table as old_table
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.overlay import measured
from vllm.overlay import timing as clock
from vllm.overlay.paths import moe_dispatch

if not has_block():
    pytest.skip("this vLLM has no fused block", allow_module_level=True)

from vllm.model_executor.kernels.gemv.matrix import Unsupported
from vllm.model_executor.kernels.hopper import requirements
from vllm.model_executor.layers.fused_moe.dispatch.block import (
    hook,
    router,
    start,
    table,
    timing,
)

CARD = "NVIDIA H20"
KEY = table.Key("int4", MoEShape(128, 768, 2048, 8), 1)
SPEEDUPS = {1: 2.0, 2: 1.5, 4: 1.03, 8: 1.01, 16: 1.2}
MEASURE = timing.speedups


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_OVERLAY_MOE_TABLES", str(tmp_path / "my tables"))
    return tmp_path / "my tables/dispatch2-NVIDIA_H20.json"


@pytest.fixture
def sizes(path, monkeypatch):
    """A start on a card that is absent. `timed` has an item for each calibration."""

    def start_once():
        kind = SimpleNamespace(format=KEY.format, shape=KEY.shape)
        runner = SimpleNamespace(moe_config=SimpleNamespace(ep_size=1))
        return start._sizes([SimpleNamespace(kind=kind, runner=runner)])

    timed = start_once.timed = []
    monkeypatch.setattr(start, "device_name", lambda: CARD)
    monkeypatch.setattr(start, "compile_block", lambda _: None)
    monkeypatch.setattr(start, "why_not_accurate", lambda _: None)
    monkeypatch.setattr(timing, "speedups", lambda *_: timed.append(1) or SPEEDUPS)
    moe_dispatch.PATH.decisions.clear()
    return start_once


def said(words):
    return any(words in line for line in moe_dispatch.PATH.decisions)


def test_only_the_first_start_measures(sizes, path):
    assert sizes() == sizes() == range(1, 5)
    assert len(sizes.timed) == 1
    assert said(f"saved in {path}")


def test_a_loss_is_saved_too(sizes, monkeypatch):
    for m in SPEEDUPS:
        monkeypatch.setitem(SPEEDUPS, m, 0.9)
    assert not sizes() and not sizes()
    assert len(sizes.timed) == 1


@pytest.mark.parametrize(
    ("fused", "is_shared", "expected"),
    [
        pytest.param([21, 60, 90], False, range(0), id="uneven rounds"),
        pytest.param([21, 21, 21], True, range(0), id="every round alike"),
        pytest.param([5, 60, 90], False, range(1, 33), id="a win all the same"),
        pytest.param([0, 0, 0], False, range(0), id="no time"),
        pytest.param([-1, -1, -1], False, range(0), id="less than no time"),
        pytest.param([math.nan] * 3, False, range(0), id="no number"),
    ],
)
def test_a_disturbed_timing_holds_for_one_start_and_is_not_saved(
    sizes, path, monkeypatch, fused, is_shared, expected
):
    monkeypatch.setattr(timing, "speedups", MEASURE)
    monkeypatch.setattr(timing, "sample", lambda *_: [[20, 20, 20], fused])
    monkeypatch.setattr(clock, "gpu_is_shared", lambda: is_shared, raising=False)
    assert sizes() == expected
    assert not path.exists() and said("not saved (other work on the GPU")
    monkeypatch.setattr(timing, "sample", lambda *_: [[20, 20, 20], [10, 10, 10]])
    monkeypatch.setattr(clock, "gpu_is_shared", lambda: False)
    assert sizes() == range(1, 33) == table.find(CARD, KEY).sizes


@pytest.mark.parametrize("speedup", [0, -2.5, math.inf, math.nan])
def test_an_entry_from_an_impossible_timing_is_measured_again(sizes, speedup):
    table.save(CARD, KEY, range(1, 33), {1: speedup})
    assert sizes() == sizes() == range(1, 5)
    assert len(sizes.timed) == 1


@pytest.mark.parametrize("off", ["0", "off", " False "])
def test_calibration_can_be_turned_off(sizes, path, monkeypatch, off):
    monkeypatch.setenv("VLLM_OVERLAY_MOE_CALIBRATE", off)
    assert not sizes() and not path.exists()
    table.save(CARD, KEY, range(2, 9), {})
    assert sizes() == range(2, 9) and not sizes.timed


def test_an_unwritable_home_only_means_that_it_is_not_saved(sizes, path):
    path.parent.write_text("A file, where the directory would be.")
    assert sizes() == range(1, 5)
    assert said("not saved")


@pytest.mark.parametrize(
    "text",
    ["{", "[]", json.dumps({"version": 3, "device": CARD, "entries": []})],
)
def test_an_unusable_table_is_left_as_it_is(sizes, path, text):
    path.parent.mkdir()
    path.write_text(text)
    assert sizes() == range(1, 5)
    assert path.read_text() == text


def test_a_block_that_is_wrong_or_fails_stays_off(sizes, path, monkeypatch):
    monkeypatch.setattr(start, "why_not_accurate", lambda _: "it is wrong")
    assert not sizes() and said("because it is wrong")

    def fail(_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(start, "why_not_accurate", fail)
    assert not sizes() and said("OutOfMemoryError: no room")
    assert not path.exists()


def test_an_entry_from_another_release_is_used_and_marked(sizes, path):
    sizes()
    contents = json.loads(path.read_text())
    contents["entries"][0]["measured_with"]["triton"] = "3.1.0"
    path.write_bytes(
        json.dumps(contents, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert sizes() == range(1, 5) and len(sizes.timed) == 1
    assert said("entry is from triton 3.1.0")


def test_ranks_save_at_once_and_keys_stay_apart(path):
    keys = [
        replace(KEY, format=name, expert_parallel_size=n)
        for name in ("int4", "bf16")
        for n in (1, 2, 4, 8)
    ]
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda n: table.save(CARD, keys[n], range(1, n + 2), {}), range(8))
        )
    assert [table.find(CARD, key).sizes[-1] for key in keys] == list(range(1, 9))


def test_saving_follows_a_link_and_leaves_files_readable(path, tmp_path):
    path.parent.mkdir()
    path.symlink_to(shared := tmp_path / "shared.json")
    before = os.umask(0o022)
    try:
        table.save(CARD, KEY, range(1, 5), SPEEDUPS)
        measured.save(result := tmp_path / "result.json", [], clock.Stopwatch())
    finally:
        os.umask(before)
    assert path.is_symlink()
    assert [each.stat().st_mode & 0o777 for each in (shared, result)] == [0o644] * 2
    shared.chmod(0o664)
    table.save(CARD, KEY, range(1, 9), SPEEDUPS)
    assert shared.stat().st_mode & 0o777 == 0o664


def test_saving_changes_nothing_that_version_1_or_the_ranks_compare(path):
    digest = moe_dispatch._tables_digest()
    table.save(CARD, KEY, range(1, 5), SPEEDUPS)
    assert moe_dispatch._tables_digest() == digest
    assert old_table.load_table(path.parent, CARD) == {}


def test_ranks_settle_on_the_sizes_that_all_of_them_have(monkeypatch):
    own = {"a": range(1, 17), "b": range(1, 5), "c": range(1, 33)}
    other = {"a": range(2, 33), "b": range(0)}

    def gather(to, mine, _group):
        to[:] = mine, other

    group = SimpleNamespace(world_size=2, cpu_group=None)
    monkeypatch.setattr(measured, "get_tp_group", lambda: group)
    monkeypatch.setattr(torch.distributed, "all_gather_object", gather)
    assert start._agree(own) == {"a": range(2, 17), "b": range(0), "c": range(0)}


def test_another_platform_imports_nothing_that_needs_cuda(monkeypatch):
    layers = {"layer": MoERunner.__new__(MoERunner)}
    compilation = SimpleNamespace(static_forward_context=layers)
    monkeypatch.setattr(
        requirements, "current_platform", SimpleNamespace(is_cuda=lambda: False)
    )
    monkeypatch.setitem(sys.modules, start.__name__, None)
    config = SimpleNamespace(compilation_config=compilation)
    hook.prepare_moe_blocks(SimpleNamespace(vllm_config=config))
    assert said("no fused block, because it needs a Hopper GPU")
    assert not any(hasattr(hook, name) for name in ("start", "attach_blocks"))


def test_a_quantised_router_is_left_to_vllm():
    gate = ReplicatedLinear.__new__(ReplicatedLinear)
    torch.nn.Module.__init__(gate)
    gate.qweight = torch.zeros(8, 16, dtype=torch.int32)  # As GPTQ and AWQ name it.
    with pytest.raises(Unsupported, match="packed"):
        router.gate_weights(gate, torch.float16, 16)


def test_a_layer_that_cannot_be_read_gets_no_block_and_stops_nothing():
    assert start.find_blocks([object()]) == {}
    assert said("no fused block, because it cannot read the layer (AttributeError")


def test_the_trial_takes_nothing_from_the_kv_cache(allocator_peak, monkeypatch):
    monkeypatch.setattr(start, "find_blocks", lambda _: {KEY: []})
    monkeypatch.setattr(start, "trying", nullcontext)
    monkeypatch.setattr(start, "of_all_ranks", lambda own: [own])
    monkeypatch.setattr(start, "_sizes", lambda _: allocator_peak.reach(99))
    start.attach_blocks(None, [])
    assert allocator_peak.as_vllm_sees_it() == allocator_peak.before
