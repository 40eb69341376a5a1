# SPDX-License-Identifier: Apache-2.0
"""Building, sharing and pruning merged trees."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.repos import append
from tests.sandbox import PATCHES, PAYLOADS, error_of, replace, run, snapshot
from vllm_overlay.core import cache
from vllm_overlay.core.install import Install
from vllm_overlay.core.merge import merge
from vllm_overlay.core.payload import VENDORED
from vllm_overlay.core.series import Series
from vllm_overlay.core.settings import Settings
from vllm_overlay.core.tree import MANIFEST

# Builds as the shim does, and reports each time that it writes a tree.
ACQUIRE = """
import os, signal, sys
from vllm_overlay.core import cache
from vllm_overlay.core import tree
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.settings import Settings

def write_tree(merge, path):
    print("building", file=sys.stderr)
    tree.write_tree(merge, path)
    if "kill" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)

cache.write_tree = write_tree
print(cache.acquire(current_merge(), Settings.from_environment().cache), flush=True)
sys.stdin.read()
"""


def build(sandbox, **settings):
    return Path(sandbox.cli("build", **settings).stdout.strip())


def start(sandbox, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", ACQUIRE, *arguments]
    return subprocess.Popen(command, env=sandbox.environment(), text=True, **pipes)


@contextmanager
def serving(sandbox):
    with start(sandbox) as process:
        yield Path(process.stdout.readline().strip())


def test_tree_is_what_git_would_make_and_the_install_is_untouched(sandbox):
    before = snapshot(sandbox.site)
    tree = build(sandbox)
    assert str(tree) == sandbox.status()["tree"]
    assert snapshot(sandbox.site) == before

    for patch in PATCHES:
        options = ("--exclude=cmake/*", "--exclude=setup.py", sandbox.patch(patch.name))
        run("git", "apply", *options, cwd=sandbox.site)
    for nested in sorted(sandbox.overlay.glob(f"{VENDORED}/patches/*/*.patch")):
        run("git", "apply", nested, cwd=sandbox.site / VENDORED / nested.parent.name)
    shipped = {
        path: (sandbox.overlay / source).read_bytes()
        for payload in PAYLOADS
        for path, source in payload.files.items()
    }
    built = snapshot(tree)
    del built[MANIFEST]
    assert built == snapshot(sandbox.site) | shipped


def test_a_disabled_patch_leaves_no_trace(sandbox):
    files = snapshot(build(sandbox, DISABLE="moe-dispatch"))
    assert not any(b"dispatch_plan" in data for data in files.values())
    assert not any("/dispatch/" in path for path in files)


def test_only_binaries_are_linked_and_times_are_kept(sandbox):
    """A library in the cache would not load from a noexec mount."""
    (sandbox.site / "vllm/big.so").write_bytes(b"\x7fELF" + bytes(2 << 20))
    (sandbox.site / "vllm/small.so.1").write_bytes(b"\x7fELF")
    (sandbox.site / "vllm/big.h").write_bytes(b" " * (2 << 20))
    os.utime(sandbox.site / "vllm/big.h", (1000, 1000))
    tree = build(sandbox)
    links = {path.name for path in tree.rglob("*") if path.is_symlink()}
    assert links == {"big.so", "small.so.1"}
    assert (tree / "vllm/big.h").stat().st_mtime == 1000


def test_an_edit_to_an_editable_install_makes_a_new_tree(sandbox):
    first = build(sandbox)
    replace(sandbox.site / "vllm/__init__.py", "import", "import ")
    assert build(sandbox) != first


@pytest.mark.parametrize("is_wheel", [True, False])
def test_an_edit_that_keeps_size_and_time_makes_a_new_tree(sandbox, is_wheel):
    if is_wheel:
        append(sandbox.site / "vllm-0.dist-info/RECORD", "same")
    file, trees = sandbox.site / "vllm/limit.py", []
    for text in ("A = 1\n", "A = 2\n"):
        file.write_text(text)
        os.utime(file, (0, 0))
        trees.append(build(sandbox))
    served = [(tree / "vllm/limit.py").read_text() for tree in trees]
    assert served == ["A = 1\n", "A = 2\n"]


def test_a_prebuilt_tree_serves_after_a_copy_that_resets_all_times(sandbox):
    tree = build(sandbox)
    for directory in (sandbox.site, sandbox.cache):
        shutil.copytree(directory.rename(f"{directory}.old"), directory, symlinks=True)
        for file in directory.rglob("*"):
            os.utime(file, (0, 0), follow_symlinks=False)
    with start(sandbox) as process:
        assert process.communicate() == (f"{tree}\n", "")


def test_ranks_that_start_together_build_once(sandbox):
    sandbox.complete()
    ranks = [start(sandbox) for _ in range(8)]
    outputs = [rank.communicate("") for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * 8
    assert {Path(out.strip()) for out, _ in outputs} == set(sandbox.entries())
    assert "".join(err for _, err in outputs) == "building\n"


def test_a_killed_builder_is_cleaned_up_after(sandbox):
    builder = start(sandbox, "kill")
    builder.communicate("")
    assert builder.returncode == -signal.SIGKILL
    assert [path.name[:8] for path in sandbox.entries()] == [".partial"]
    tree = build(sandbox)
    assert sandbox.entries() == [tree]


def test_a_tree_that_a_cleaner_emptied_is_rebuilt(sandbox):
    tree = build(sandbox)
    whole = snapshot(tree)
    shutil.rmtree(tree / "vllm")
    assert snapshot(build(sandbox)) == whole


def test_lost_and_emptied_files_are_replaced_under_a_running_server(sandbox):
    with serving(sandbox) as tree:
        whole = snapshot(tree)
        for name in ("_version.py", "envs.py"):
            (tree / "vllm" / name).write_bytes(b"")
        shutil.rmtree(tree / "vllm/model_executor")
        assert snapshot(build(sandbox)) == whole
        assert "kept: in use" in sandbox.cli("prune", "--all").stdout


def test_every_source_file_is_synced_before_the_rename(sandbox, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda n: synced.append(os.readlink(f"/proc/self/fd/{n}"))
    )
    settings = Settings((), sandbox.cache, False)
    merged = merge(Series(sandbox.overlay), Install(sandbox.site / "vllm"), settings)
    files = snapshot(cache.acquire(merged, sandbox.cache))
    assert set(files) <= {re.sub(r".*/\.partial-\w+/", "", path) for path in synced}


def test_a_wheel_that_is_edited_under_the_same_record_is_followed(sandbox):
    append(sandbox.site / "vllm-0.dist-info/RECORD", "same")
    file = sandbox.site / "vllm/configs/tuned.json"
    build(sandbox)
    for text in ("1", "2", "30"):
        file.unlink(missing_ok=True)
        append(file, text)
        assert (build(sandbox) / "vllm/configs/tuned.json").read_text() == text


def test_a_tree_outlives_new_times_on_a_wheels_files(sandbox):
    append(sandbox.site / "vllm-0.dist-info/RECORD", "same")
    copy = build(sandbox) / "vllm/_version.py"
    before = copy.stat().st_ino
    os.utime(sandbox.site / "vllm/_version.py", (1, 1))
    assert (build(sandbox) / "vllm/_version.py").stat().st_ino == before


def test_prune_spares_running_and_current_trees_and_other_files(sandbox):
    idle = build(sandbox, DISABLE="moe-dispatch")
    notes = sandbox.cache / "notes"
    notes.mkdir()
    with serving(sandbox) as running:
        replace(sandbox.patch("moe-dispatch"), "faster kernel.", "better kernel.")
        current = build(sandbox)
        report = sandbox.cli("prune").stdout
        assert f"{running}: kept: in use" in report
        assert f"{idle}: removed" in report
        assert set(sandbox.entries()) == {running, current, notes}
    sandbox.cli("prune", "--all")
    assert sandbox.entries() == [notes]


def test_an_unusable_cache_names_the_variable(sandbox):
    (sandbox.root / "file").touch()
    for path in (sandbox.root / "file/cache", sandbox.site / "vllm/cache"):
        done = sandbox.cli("build", check=False, CACHE=path)
        assert "Set VLLM_OVERLAY_CACHE" in error_of(done)


def test_default_cache_is_under_xdg(sandbox):
    env = sandbox.environment(CACHE="") | {"XDG_CACHE_HOME": str(sandbox.root)}
    done = run(sys.executable, "-m", "vllm_overlay", "build", env=env)
    assert Path(done.stdout.strip()).parent == sandbox.root / "vllm-overlay"
