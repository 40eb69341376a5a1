# SPDX-License-Identifier: Apache-2.0
"""A new patch needs only files of its own, and a line in `series`.

This follows the walk-through in CONTRIBUTING.md, with the toy patch in `toy/`.
"""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.marks import full
from tests.repos import append
from tests.sandbox import PATCHES, ROOT, Sandbox, run

TOY = Path(__file__).with_name("toy")
# Only the toy and what it requires, for speed.
OTHERS = ",".join(patch.name for patch in PATCHES[1:])
# A worker starts twice on an absent H200, whose clock favours 256 threads at one token.
USE = """
from types import SimpleNamespace
from vllm_overlay.harness.cpu import emulate_gpu
emulate_gpu()
import torch
from vllm import envs, overlay_ranks
from vllm.config import LoggingConfig, VllmConfig, set_current_vllm_config
from vllm.logger import configure_logging
from vllm.model_executor.layers.activation import ReLUSquaredActivation
from vllm.overlay import device, lifecycle, timing
from vllm.overlay.paths.toy_relu2 import PATH
from vllm.platforms import current_platform
from vllm_overlay.harness.cpu_cuda import kernels_on
configure_logging(LoggingConfig())  # As an engine does.
current_platform.validate_environ(hard_fail=True)
times = iter([[[9], [5], [4]], [[9], [9], [9]]])
timing.sample, timing.gpu_is_shared = lambda *_: next(times), lambda: False
with set_current_vllm_config(config := VllmConfig()), kernels_on("cpu") as card:
    device._current = card
    for _ in range(2):
        layer = ReLUSquaredActivation()
        layer.op = lambda out, x: out.copy_(layer.forward_native(x))
        runner = SimpleNamespace(model=layer, get_model=lambda: layer)
        runner.get_draft_model = lambda: None
        worker = SimpleNamespace(vllm_config=config, model_runner=runner)
        worker.get_model = lambda: layer
        lifecycle.prepare_fast_paths(worker, "before_capture")
    sums = [layer.forward_cuda(torch.full((m, 1), 3).bfloat16()).sum() for m in (1, 2)]
name = "VLLM_OVERLAY_TOY_RELU2"
key, shared = envs.compile_factors()[name], overlay_ranks.settings()[name]
print(*map(int, sums), PATH.calls["relu2"], key, shared)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("toy"))
    shutil.rmtree(sandbox.site)  # The installed vLLM will do.
    root = sandbox.overlay.parent
    shutil.copytree(ROOT / "docs", root / "docs")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, root)
    files = [each for each in TOY.rglob("*") if each.is_file()]
    assert not any((root / file.relative_to(TOY)).exists() for file in files)
    shutil.copytree(TOY, root, dirs_exist_ok=True)
    append(sandbox.patches / "series", "0099-toy-relu2.patch\n")
    return sandbox


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "9 18 1 on on"),
        full({"TOY_RELU2": "off"}, "9 18 0 off off"),
        # vLLM still accepts the variable of a patch that is left out.
        full({"TOY_RELU2": "on", "DISABLE": f"{OTHERS},toy-relu2"}, "9 18 0 on on"),
    ],
)
def test_it_serves_and_its_variable_is_registered(
    project, tmp_path, monkeypatch, settings, expected
):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    done = project.python("-c", USE, **{"DISABLE": OTHERS} | settings)
    assert done.stdout.splitlines()[-1] == expected
    off = "Toy ReLU: stock, because VLLM_OVERLAY_TOY_RELU2 is off."
    assert (off in done.stdout + done.stderr) == ("off" in expected)
    assert ("BF16: 256 threads at M=1." in done.stdout + done.stderr) == (not settings)


@pytest.mark.full
def test_check_runs_it(project):
    rows = project.cli("check", DISABLE=OTHERS).stdout.splitlines()
    assert [row.split()[-2] for row in rows if "toy-relu2" in row] == ["ok"]


def test_its_benchmark_reaches_its_page_and_the_readme(project):
    root = project.overlay.parent
    rows = root / "docs/results/toy.json"
    project.cli("bench", "toy", "--calls", "10", "--json", rows, DISABLE=OTHERS)
    assert json.loads(rows.read_text())[0]["case"] == {"calls": 10}
    project.python("-m", "vllm_overlay.commands.report")
    assert "| 10 " in (root / "docs/patches/toy-relu2.md").read_text()
    assert "| [toy-relu2] " in (root / "README.md").read_text()
    assert "Square a ReLU in one kernel" in (root / "docs/overlay.md").read_text()


def test_the_wheel_has_it(project, tmp_path):
    code = f"from setuptools import build_meta as b; b.build_wheel({str(tmp_path)!r})"
    run(sys.executable, "-c", code, cwd=project.overlay.parent)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    for file in (
        *TOY.glob("overlay/**/*.py"),
        *TOY.rglob("*.cuh"),
        *TOY.glob("patches/*"),
    ):
        tail = "/".join(file.parts[-2:])
        assert any(name.endswith(tail) for name in names), file
