# SPDX-License-Identifier: Apache-2.0
"""The benchmarks against a real `vllm serve`. Without a GPU, its worker is made up."""

import json
import os
from pathlib import Path

import pytest

from tests.sandbox import install_absent_gpu
from vllm_overlay.commands import cli
from vllm_overlay.harness import models, results
from vllm_overlay.suites.serving import bench as serve
from vllm_overlay.suites.serving import first_token, rounds
from vllm_overlay.suites.serving.arms import Setup

NO_WARM_UP = (
    '--kernel-config={"enable_jit_warmup":false,"enable_flashinfer_autotune":false}'
)
OTHER_ROW = {
    "area": "moe",
    "case": {"m": 1},
    "gpu": "GPU",
    "stock_us": 2.0,
    "overlay_us": 1.0,
}


@pytest.fixture
def absent_gpu(tmp_path, monkeypatch):
    entries = install_absent_gpu(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, entries)))
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # It starts sooner.
    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)
    monkeypatch.setattr(serve, "require_gpu", lambda: "GPU")
    monkeypatch.setattr(serve, "free_memory", lambda: 0)
    models.write_config(
        tmp_path / "model",
        models.SMALL | {"quantization_config": None, "max_position_embeddings": 8192},
    )
    # With no KV cache vLLM does not split prompts, so they have to fit in a step.
    return [
        "--worker-cls=absent_engine.Worker",
        "--no-async-scheduling",
        "--max-num-batched-tokens=16384",
    ]


def bench(work, batches, *options):
    arguments = [work / "model", "--batch", batches, "--json", work / "rows.json", "--"]
    arguments += ["--skip-tokenizer-init", "--enforce-eager", *options]
    return cli.main(["bench", "serve", *map(str, arguments)])


@pytest.mark.full
def test_it_times_both_arms_and_resumes(tmp_path, absent_gpu, monkeypatch, capsys):
    path = Path(tmp_path, "rows.json")
    path.write_text(json.dumps([OTHER_ROW]))
    assert bench(tmp_path, "1, 3", *absent_gpu) == 0
    first = capsys.readouterr().out
    other, *rows = json.loads(path.read_text())
    assert other == OTHER_ROW
    assert [row["case"]["batch"] for row in rows] == [1, 3]
    for row in rows:
        assert row["stock_us"] > 0 < row["overlay_us"]
        assert list(row["details"]["stock"]["moe_calls"]) == ["triton"]
        assert list(row["details"]["overlay"]["moe_calls"]) == ["gemv"]
    assert rows[0]["details"]["overlay"]["moe_calls"] == {"gemv": 9}
    assert first.count("batch 3, overlay") == 3

    def start(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Setup, "start", start)
    assert bench(tmp_path, "1,3", *absent_gpu) == 0
    assert first.endswith(capsys.readouterr().out)
    assert bench(tmp_path, "1,2", *absent_gpu) == 130
    assert bench(tmp_path, "1", *absent_gpu, "--seed=1") == 130
    assert json.loads(path.read_text()) == [other, *rows]


@pytest.mark.full
def test_a_fixed_batch_takes_other_lengths(tmp_path, absent_gpu, monkeypatch, capsys):
    sent, complete = set(), rounds.complete

    def noted(server, prompts, tokens, seed=0):
        sent.add((len(prompts[0]), tokens, seed))
        return complete(server, prompts, tokens, seed)

    monkeypatch.setattr(rounds, "complete", noted)
    path = tmp_path / "rows.json"
    arguments = [str(tmp_path / "model"), "--batch=2", "--rounds=2", f"--json={path}"]
    arguments += ["--input-tokens=6000", "--output-tokens=9", "--", *absent_gpu]
    arguments += ["--skip-tokenizer-init", "--enforce-eager"]
    assert cli.main(["bench", "serve", *arguments]) == 0
    assert {(6000, 9, 0), (6000, 9, 1)} <= sent
    assert "6000 tokens in and 9 out" in capsys.readouterr().out
    (row,) = results.load(path)
    assert (row.case["input_tokens"], row.case["output_tokens"]) == (6000, 9)


@pytest.mark.full
def test_a_known_delay_of_the_first_token_is_found(tmp_path, absent_gpu, monkeypatch):
    monkeypatch.setattr(first_token, "require_gpu", lambda: "GPU")
    monkeypatch.setattr(first_token, "free_memory", lambda: 139 << 30)
    monkeypatch.setenv("STEPS_LOG", str(tmp_path / "steps"))
    path = tmp_path / "rows.json"
    arguments = [
        "qwen3-30b-bf16",
        "--pairs=8",
        "--tokens=64,3000",
        f"--json={path}",
        "--",
    ]
    arguments += [*absent_gpu, "--worker-cls=delayed_engine.Worker", "--enforce-eager"]
    assert cli.main(["bench", "first-token", *arguments]) == 0
    rows = results.load(path)
    waits, gpu = (
        results.select(rows, "first-token", timed=n) for n in ("first token", "GPU")
    )
    assert [row.case["tokens"] for row in waits] == [64, 3000]
    for row in waits:
        assert row.overlay_us - row.stock_us == pytest.approx(100_000, rel=0.3)
    assert [(row.stock_us, row.overlay_us) for row in gpu] == [(60, 30)] * 2

    steps = [line.split() for line in (tmp_path / "steps").read_text().splitlines()]
    in_turns = [on == "True" for tokens, on in steps if tokens == "3000"]
    assert in_turns[:20] == [False, True, True, False] * 5


@pytest.mark.gpu
def test_an_uncalibrated_shape_is_served_by_stock_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_OVERLAY_MOE_CALIBRATE", "0")
    changes = {"num_experts": 24, "max_position_embeddings": 8192}
    models.write_config(tmp_path / "model", models.SMALL | changes)
    options = ["--load-format=dummy", "--kv-cache-memory-bytes=64M"]
    options += ["--gpu-memory-utilization=0.01", NO_WARM_UP]
    assert bench(tmp_path, "1", *options) == 0
    (row,) = json.loads((tmp_path / "rows.json").read_text())
    for arm in ("stock", "overlay"):
        assert row["details"][arm]["moe_calls"] == {"triton": 2 * 9}
