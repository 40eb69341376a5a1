# SPDX-License-Identifier: Apache-2.0
"""`calibrate`. Without a GPU, its clock and its graph replays are stand-ins."""

import json
from unittest import mock

import pytest
import torch

from tests.cards import set_clock
from vllm.model_executor.layers.fused_moe.dispatch import table
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.overlay import timing
from vllm.overlay.device import current_device
from vllm_overlay.commands import cli
from vllm_overlay.harness import models
from vllm_overlay.suites.moe_dispatch import (
    calibrate,
    crossover,
    layers,
    table_file,
    workload,
)
from vllm_overlay.suites.moe_dispatch.inputs import make_weights
from vllm_overlay.suites.moe_dispatch.layer import make_layer

SHAPE = MoEShape(4, 128, 128, 1)
OTHER = MoEShape(5, 128, 128, 2)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_OVERLAY_MOE_TABLES", str(tmp_path / "my tables"))
    return table.table_path(tmp_path / "my tables", current_device().name)


@pytest.fixture
def absent_gpu(monkeypatch, device):
    """The real workload and checks. Only hot routes at M=2 are slow, in graphs."""

    def sample(arms, _rounds, is_eager):
        ids = arms[1][0].args[0].topk_ids
        hot = len(ids) == 2 and ids.unique().numel() == 1
        return [[10.0] * 5, [9.9 if hot and not is_eager else 5.0] * 5]

    monkeypatch.setenv("VLLM_MOE_USE_DEEP_GEMM", "0")
    monkeypatch.setattr(calibrate, "require_gpu", lambda: current_device().name)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 20, 1 << 20))
    monkeypatch.setattr(
        workload, "make_weights", lambda shape, _, n: make_weights(shape, device, n)
    )
    for name in ("_replayed", "_repeated"):
        monkeypatch.setattr(workload, name, lambda layer, batch: layer(batch).clone())
    monkeypatch.setattr(timing, "sample", sample)
    monkeypatch.setattr(timing, "gpu_is_shared", lambda: False)


@pytest.mark.full
def test_the_next_layer_uses_what_was_measured(
    path, absent_gpu, device, capsys, monkeypatch
):
    monkeypatch.setattr(crossover, "ROUTES", ("balanced", "hot"))  # For speed.
    monkeypatch.setattr(layers.Engine, "probe", "builtins:divmod")  # It cannot start.
    tiny = {"num_experts": 4, "num_experts_per_tok": 1, "hidden_size": 128}
    work = path.parent.parent
    models.write_config(work, tiny | {"moe_intermediate_size": 256})
    arguments = [str(work), "-tp", "2", "--plot", str(work / "plot.svg")]
    assert cli.main(["calibrate", *arguments]) == 0
    output = capsys.readouterr().out
    assert "vLLM cannot build" in output
    assert "| 1 | 2.00x gemv     | 2.00x gemv  |" in output
    assert "| 2 | 1.01x stock    | 2.00x stock |" in output
    assert "DeepGEMM is not measured, because" in output
    assert str(SHAPE) in (work / "plot.svg").read_text()
    layer = make_layer(make_weights(SHAPE, device))
    assert layer.kernel.dispatch_plan.window == table.Window(eager=1, captured=1)


def route(speedups):
    """From M=1 on: in CUDA graphs, and eagerly."""
    return mock.Mock(speedup=lambda m, is_eager: speedups[m - 1][is_eager])


def test_the_gemv_must_also_beat_the_backend_that_vllm_chose():
    routes = route([(2, 2)] * 4), route([(1.5, 3), (1, 1)])
    assert crossover.sweep_gemv(routes, 4) == ({1: 1.5, 2: 1}, {1: 2, 2: 1})


def test_a_wrong_result_earns_nothing(path, absent_gpu, monkeypatch, capsys):
    monkeypatch.setattr(workload, "_replayed", lambda layer, batch: layer(batch) * 1.02)
    assert cli.main(["calibrate", "--shape", "4,128,128,1"]) == 1
    assert "the gemv path is wrong" in capsys.readouterr().err
    assert not path.exists()


@pytest.mark.parametrize("text", ["{", '{"version": 2, "device": "x", "entries": []}'])
def test_an_unusable_table_is_never_overwritten(path, absent_gpu, capsys, text):
    path.parent.mkdir()
    path.write_text(text)
    assert cli.main(["calibrate", "--shape", "4,128,128,1"]) == 1
    assert f"cannot add to {path}" in capsys.readouterr().err
    assert path.read_text() == text


def test_saving_keeps_other_entries_and_unknown_fields(tmp_path):
    path = table_file.save(tmp_path, "GPU", OTHER, table.Window(7, 7))
    before = json.loads(path.read_text()) | {"note": "mine"}
    path.write_bytes(json.dumps(before).encode("utf-8-sig"))
    for bound in (1, 2):
        table_file.save(tmp_path, "GPU", SHAPE, table.Window(bound, bound))
    after = json.loads(path.read_text())
    assert after["entries"].pop()["gemv_max_m"] == {"eager": 2, "captured": 2}
    assert after == before


def test_a_win_must_hold_beyond_the_noise(path, absent_gpu, monkeypatch, capsys):
    set_clock(monkeypatch, lambda _: [[11] * 5, [9, 11, 13, 15, 17]])
    assert cli.main(["calibrate", "--shape", "4,128,128,1"]) == 1
    assert "disturbed the timing" in capsys.readouterr().err and not path.exists()


def test_a_window_has_no_holes():
    speedups = [(2, 2), (2, 1.02), (1.03, 2), (1.02, 2), (2, 2)]
    captured, eager = crossover.sweep_gemv([route(speedups)], 5)
    assert len(captured) == 4
    assert crossover.window(captured, eager, {}) == table.Window(1, 3)


@pytest.mark.parametrize(
    ("speedups", "expected"),
    [
        ([1.0, 1.02, 0.5, float("nan")], range(0)),
        ([0.9, 1.1, 1.1, 1.1], range(200, 401)),
        ([1.1, 1.1, 1.0, 1.1], range(100, 201)),
        ([1.1, 1.0, 1.0, 1.1], range(400, 401)),
    ],
)
def test_deep_gemm_gets_one_unbroken_range(speedups, expected):
    measured = dict(zip((100, 200, 300, 400), speedups, strict=True))
    assert crossover.window({}, {}, measured).deepgemm == expected


def test_deep_gemm_must_also_win_back_its_launch_time(absent_gpu, monkeypatch):
    """It takes 400 µs more of the host's time, and half of stock's on the GPU."""

    def sample(arms):
        tokens = len(arms[0][0].args[0].topk_ids)
        return [[max(600, tokens)] * 5, [max(1000, tokens / 2)] * 5]

    set_clock(monkeypatch, sample)
    monkeypatch.setattr(workload.Workload, "verify", lambda *_, **__: "deepgemm")
    monkeypatch.setattr(crossover, "PREFILL_SIZES", (256, 1260, 2100))
    route = crossover.Route(workload.Workload(SHAPE, None), "deepgemm")
    speedups = list(crossover.sweep_deep_gemm(route).values())
    assert speedups[1:] == pytest.approx([0.9, 2100 / 1450])


def test_a_deep_gemm_range_survives_saving_and_can_be_withdrawn(tmp_path):
    for window in (table.Window(1, 2, range(512, 8193)), table.Window(1, 2)):
        path = table_file.save(tmp_path, "GPU", SHAPE, window)
        assert table.parse_table(json.loads(path.read_text()), "GPU") == {SHAPE: window}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "give a MODEL"),
        (["--shape", "8,100,128,2"], "multiples of 128"),
        (["--shape", "qwen"], "EXPERTS,N,K,TOP_K"),
        (["--shape", "8,128,128,2", "-tp", "2"], "--shape is per rank"),
        (["--shape", "8,128,128,2", "--plot", "plot.doc"], "ends in .png"),
    ],
)
def test_mistakes_are_reported_before_measuring(capsys, arguments, expected):
    assert cli.main(["calibrate", *arguments]) == 1
    assert expected in capsys.readouterr().err


@pytest.mark.gpu
def test_a_real_calibration_finds_a_window(path):
    assert cli.main(["calibrate", "--shape", "128,768,2048,8"]) == 0
    (entry,) = json.loads(path.read_text())["entries"]
    assert entry["gemv_max_m"]["captured"] >= 1
