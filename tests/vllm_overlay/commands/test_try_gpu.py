# SPDX-License-Identifier: Apache-2.0
"""`try-gpu`. With no GPU it is told of one, and its steps really fail or end."""

import getpass
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.marks import needs_block
from tests.sandbox import run
from vllm_overlay.commands import cli, try_gpu
from vllm_overlay.core import launch
from vllm_overlay.harness.absent.cards import CARDS


@pytest.mark.parametrize("card", ["RTX-4090", "B200", "MI300X"])
def test_each_step_is_a_command(card):
    steps = list(try_gpu._steps(CARDS[card]))
    verbs = [cli.parse(shlex.split(step))["verb"] for step in steps]
    assert len(set(verbs)) == {"RTX-4090": 4, "B200": 5, "MI300X": 2}[card]


def test_the_report_has_each_steps_outcome(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(try_gpu, "require_gpu", lambda: None)
    monkeypatch.setattr(try_gpu, "local_card", lambda: CARDS["RTX-4090"])
    steps = ["--version", f"compare model --text {tmp_path}/absent.txt", "status"]
    monkeypatch.setattr(try_gpu, "_steps", lambda _: steps)
    assert cli.main(["try-gpu"]) == 1
    head, version, shown, _, error, status, *_ = capsys.readouterr().out.split("\n\n")[
        1:
    ]
    assert head.startswith("sm_89, 128 SMs, 23 GiB")
    assert version.endswith("--version`: done") and shown.startswith("    0.")
    assert ".../absent.txt" in error and str(tmp_path) not in error
    assert status.endswith("status`: done")


@pytest.mark.gpu
@pytest.mark.full
@needs_block
def test_every_step_ends_in_time_from_cold_caches(tmp_path):
    """The GPU has to be idle."""
    caches = ("VLLM_OVERLAY_CACHE", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")
    caches += ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TILELANG_CACHE_DIR")
    env = launch.environment(**{name: str(tmp_path / name) for name in caches})
    report = run(*try_gpu.COMMAND, "try-gpu", env=env, check=False).stdout
    print(report)
    assert set(re.findall(r"(?m)^`vllm-overlay .*`: (.*)", report)) == {"done"}
    assert ("MoE dispatch for mxfp4" in report) == ("bench serve" in report)
    assert str(tmp_path) not in report


def test_a_slow_step_is_stopped_shows_its_progress_and_leaves_time(monkeypatch, capsys):
    code = "import os, sys, time; os.write(2, b'began'); time.sleep(int(sys.argv[1]))"
    monkeypatch.setattr(try_gpu, "COMMAND", (sys.executable, "-c", code))
    monkeypatch.setattr(try_gpu, "require_gpu", lambda: None)
    monkeypatch.setattr(try_gpu, "local_card", lambda: CARDS["RTX-4090"])
    monkeypatch.setattr(try_gpu, "_steps", lambda _: ["1000", "0"])
    assert not try_gpu.try_gpu(0.1)
    *_, slow, shown, quick = capsys.readouterr().out.split("\n\n")
    assert "out of time" in slow and shown.split() == ["began"]
    assert quick.split()[-1] == "done"
    assert "out of time" in try_gpu._run([], -1)[0]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('File "/srv/acme/venv/a.py", line 1', 'File ".../a.py", line 1'),
        ("/home/Jo Doe/.cache/x and /home/Jo Doe", ".../x and /..."),
        ("jo's run, in /data/jo", "...'s run, in .../..."),
        ("| 1/2 | ms/token | join |", "| 1/2 | ms/token | join |"),
    ],
)
def test_private_names_are_left_out(monkeypatch, text, shown):
    monkeypatch.setattr(Path, "home", lambda: Path("/home/Jo Doe"))
    monkeypatch.setattr(getpass, "getuser", lambda: "jo")
    assert try_gpu.without_private_names(text) == shown
