# SPDX-License-Identifier: Apache-2.0
"""Programs that were written against release 0.1.0 still find its Python names."""

import importlib
import pickle
from pathlib import Path

import pytest

from tests.sandbox import ROOT, run
from vllm_overlay import moved
from vllm_overlay.core import merge

# Each line is a module, and then its public functions and classes.
LISTED = Path(__file__).with_name("names-0.1.0.txt").read_text().splitlines()
NAMES = {line.split()[0]: line.split()[1:] for line in LISTED}


def test_every_public_function_and_class_is_at_its_old_path():
    assert len(NAMES) > 100
    missing = [
        f"{module}.{name}"
        for module, names in NAMES.items()
        for old in [importlib.import_module(module)]
        for name in names
        if not callable(getattr(old, name, None))
    ]
    assert missing == []


def test_the_table_has_only_modules_that_existed():
    assert {f"vllm_overlay.{old}" for old in moved.MOVED} <= set(NAMES)


def test_an_old_path_gives_the_same_objects():
    from vllm_overlay import merge as old
    from vllm_overlay.carry.entry import Entry
    from vllm_overlay.carry.patch_set.full_patch import FullPatch

    assert old is merge and merge.__spec__.name == "vllm_overlay.core.merge"
    assert Entry is FullPatch
    assert pickle.loads(b"cvllm_overlay.merge\nMerge\n.") is merge.Merge
    with pytest.raises(ImportError):
        from vllm_overlay.carry.entry import nothing  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import vllm_overlay.bench.nothing  # noqa: F401


def test_old_modules_still_run_as_programs(sandbox):
    assert "usage: scripts/serve.sh" in (
        sandbox.python("-m", "vllm_overlay.quickstart", "--help").stdout
    )
    project = sandbox.overlay.parent
    run("cp", "-r", ROOT / "docs", project)
    page = project / "docs/patches/overlay-hooks.md"
    expected = page.read_text()
    page.write_text(expected.replace("| warm", "| stale"))
    sandbox.python("-m", "vllm_overlay.bench.report")
    assert page.read_text() == expected


def test_the_shim_of_release_0_1_0_is_still_known_as_one(sandbox):
    shim = sandbox.overlay / "vllm/__init__.py"
    shim.write_text(shim.read_text().replace(".core.shim", ".shim"))
    sandbox.set_version("0.1")
    assert "but 0.1 is installed" in sandbox.refusal()
