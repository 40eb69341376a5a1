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

from tests.repos import append
from tests.sandbox import PATCHES, ROOT, Sandbox, run

TOY = Path(__file__).with_name("toy")
# Only the toy and what it requires, for speed.
OTHERS = ",".join(patch.name for patch in PATCHES[1:])
USE = """
from vllm import envs, overlay_ranks
from vllm.config import LoggingConfig
from vllm.logger import configure_logging
from vllm.overlay.paths.toy_halves import PATH
from vllm.platforms import current_platform
from vllm.utils.math_utils import cdiv
configure_logging(LoggingConfig())  # As an engine does.
current_platform.validate_environ(hard_fail=True)
name = "VLLM_OVERLAY_TOY_HALVES"
key, shared = envs.compile_factors()[name], overlay_ranks.settings()[name]
print(cdiv(7, 2), PATH.calls["shift"], key, shared)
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
    append(sandbox.patches / "series", "0099-toy-halves.patch\n")
    return sandbox


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "4 1 on on"),
        ({"TOY_HALVES": "off"}, "4 0 off off"),
        # vLLM still accepts the variable of a patch that is left out.
        ({"TOY_HALVES": "on", "DISABLE": f"{OTHERS},toy-halves"}, "4 0 on on"),
    ],
)
def test_it_serves_and_its_variable_is_registered(project, settings, expected):
    done = project.python("-c", USE, **{"DISABLE": OTHERS} | settings)
    assert done.stdout.splitlines()[-1] == expected
    off = "Toy halves: stock, because VLLM_OVERLAY_TOY_HALVES is off."
    assert (off in done.stdout + done.stderr) == ("off" in expected)


def test_check_runs_it(project):
    rows = project.cli("check", DISABLE=OTHERS).stdout.splitlines()
    assert [row.split()[-2] for row in rows if "toy-halves" in row] == ["ok"]


def test_its_benchmark_reaches_its_page_and_the_readme(project):
    root = project.overlay.parent
    rows = root / "docs/results/toy.json"
    project.cli("bench", "toy", "--calls", "10", "--json", rows, DISABLE=OTHERS)
    assert json.loads(rows.read_text())[0]["case"] == {"calls": 10}
    project.python("-m", "vllm_overlay.commands.report")
    assert "| 10 " in (root / "docs/patches/toy-halves.md").read_text()
    assert "| [toy-halves] " in (root / "README.md").read_text()
    assert "Halve with a shift" in (root / "docs/overlay.md").read_text()


def test_the_wheel_has_it(project, tmp_path):
    code = f"from setuptools import build_meta as b; b.build_wheel({str(tmp_path)!r})"
    run(sys.executable, "-c", code, cwd=project.overlay.parent)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    for file in (*TOY.glob("overlay/**/*.py"), *TOY.glob("patches/*")):
        tail = "/".join(file.parts[-2:])
        assert any(name.endswith(tail) for name in names), file
