# SPDX-License-Identifier: Apache-2.0
"""Each way to install gives a working command outside the checkout."""

import json
import shutil
import sys
import sysconfig
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest

from tests.marks import full
from tests.repos import make_repo
from tests.sandbox import (
    PATCHES,
    ROOT,
    clean_environment,
    copy_patch_set,
    error_of,
    run,
    snapshot,
)
from vllm_overlay.core.merge import current_merge

WHERE = "import importlib.util as u; print(u.find_spec('vllm').origin)"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    copy_patch_set(directory)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    return make_repo(directory)


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from a source distribution, so that both are known to be whole."""
    work = tmp_path_factory.mktemp("dist")
    code = f"from setuptools import build_meta as b; b.build_sdist({str(work)!r})"
    run(sys.executable, "-c", code, cwd=source)
    run(sys.executable, "-m", "pip", "wheel", "-q", *work.glob("*.tar.gz"), cwd=work)
    (built,) = work.glob("*.whl")
    return built


def test_the_wheel_keeps_to_its_own_package_and_needs_nothing(wheel):
    archive = zipfile.ZipFile(wheel)
    tops = {name.partition("/")[0].partition("-")[0] for name in archive.namelist()}
    assert tops == {"vllm_overlay"}
    assert not [name for name in archive.namelist() if name.endswith((".pth", ".pyc"))]
    (metadata,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
    required = message_from_bytes(archive.read(metadata)).get_all("Requires-Dist")
    assert all("extra ==" in line and not line.startswith("vllm") for line in required)


def test_the_wheel_has_every_file_of_the_tools_and_of_each_release(wheel, source):
    homes = {
        "overlay/vllm_overlay": "vllm_overlay",
        "overlay/vllm": "vllm_overlay/_bundled/overlay/vllm",
        "patches": "vllm_overlay/_bundled/patches",
    }
    expected = {
        f"{home}/{path}"
        for top, home in homes.items()
        for path in snapshot(source / top)
    }
    names = zipfile.ZipFile(wheel).namelist()
    assert {name for name in names if ".dist-info/" not in name} == expected


@pytest.fixture
def call(tmp_path):
    """Run a command, given `tmp_path/env`: a new environment that sees our vLLM."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "shared.pth").write_text(sysconfig.get_path("purelib"))
    launcher = "from vllm.entrypoints.cli.main import main; main()"
    (tmp_path / "env/bin/vllm").write_text(f"#!{python}\n{launcher}\n")
    (tmp_path / "env/bin/vllm").chmod(0o755)
    env = clean_environment(VLLM_OVERLAY_CACHE=tmp_path / "cache")

    def call(*words, check=True):
        return run(*words, env=env, cwd=tmp_path, check=check)

    return call


@pytest.mark.parametrize("how", [full("directory"), "wheel", full("git")])
def test_install_run_and_uninstall(source, wheel, tmp_path, call, how):
    python, command = (tmp_path / "env/bin" / n for n in ("python", "vllm-overlay"))
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    stock, before = call(python, "-c", WHERE).stdout, set(site.rglob("*"))
    what = {"directory": source, "wheel": wheel, "git": f"git+{source.as_uri()}"}[how]
    call(python, "-m", "pip", "install", "--quiet", "--ignore-installed", what)
    assert call(python, "-c", WHERE).stdout == stock

    digest = current_merge().digest
    assert json.loads(call(command, "status", "--json").stdout)["digest"] == digest
    shim = Path(call(command, "run", "--", "python", "-c", WHERE).stdout.strip())
    assert shim.is_relative_to(site)
    if how == "wheel":
        served = call(command, "run", "--", "vllm", "serve", "--help")
        assert f"digest {digest}; applied: overlay-hooks" in served.stderr
        assert "vllm serve" in served.stdout
        assert "from a clone" in error_of(call(command, "export", ".", check=False))

    call(python, "-m", "pip", "uninstall", "--yes", "vllm-overlay")
    assert set(site.rglob("*")) == before
    assert call(python, "-c", WHERE).stdout == stock


@pytest.mark.full
def test_the_installed_wheel_checks_every_patch(wheel, tmp_path, call):
    """`.ci/run` runs this on every release."""
    scripts = tmp_path / "env/bin"
    call(scripts / "python", "-m", "pip", "install", "-q", "--ignore-installed", wheel)
    rows = call(scripts / "vllm-overlay", "check").stdout.splitlines()
    passed = {row.split()[1] for row in rows if "| ok" in row}
    assert passed == {patch.name for patch in PATCHES}
