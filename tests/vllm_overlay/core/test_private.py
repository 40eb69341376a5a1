# SPDX-License-Identifier: Apache-2.0
"""Serving the private patch sets that VLLM_OVERLAY_PATCHES names."""

from pathlib import Path

import pytest

from tests.repos import append, one_line_diff
from tests.sandbox import RELEASE, error_of, save_as_on_windows, snapshot

FILE = "vllm/sample.py"


@pytest.fixture
def mine(sandbox):
    append(sandbox.site / FILE, "A = 1\n")
    directory = sandbox.root / "my patches"
    append(directory / "10-two.patch", one_line_diff(FILE, "A = 1", "A = 2"))
    append(directory / "20-three.diff", one_line_diff(FILE, "A = 2", "A = 3"))
    return directory


def rows(sandbox, sets, **settings):
    """The private patches' states and reasons."""
    own = {row["name"] for row in sandbox.status()["patches"]}
    found = sandbox.status(PATCHES=sets, **settings)["patches"]
    return [tuple(row.values()) for row in found if row["name"] not in own]


def served(sandbox, sets, path=FILE):
    return Path(sandbox.cli("build", PATCHES=sets).stdout.strip(), path).read_text()


def test_sets_apply_in_turn_and_count_in_the_digest(sandbox, mine):
    other = sandbox.root / "other"
    append(other / "four.patch", one_line_diff(FILE, "A = 3", "A = 4"))
    both = f" {mine}:other/: "
    assert [row[:2] for row in rows(sandbox, both)] == [
        (name, "applied") for name in ("two", "three", "four")
    ]
    assert served(sandbox, both) == "A = 4\n"
    digests = {sandbox.status(PATCHES=sets)["digest"] for sets in ("", mine, both)}
    assert len(digests) == 3
    assert sandbox.status(PATCHES=mine.rename(other / "x"))["digest"] in digests
    assert (sandbox.site / FILE).read_text() == "A = 1\n"


def test_a_series_gives_the_order_however_it_was_saved(sandbox, mine):
    (mine / "10-two.patch").rename(mine / "30-two.patch")
    assert "patch three does not apply" in sandbox.refusal(PATCHES=mine)
    append(mine / "off.patch", "")
    append(mine / "series", "30-two.patch \n\n# off.patch\n 20-three.diff\n")
    save_as_on_windows(mine)
    assert served(sandbox, mine) == "A = 3\n"


def test_disabling_follows_requirements_across_sets(sandbox, mine):
    diff = one_line_diff(FILE, "A = 2", "A = 3")
    (mine / "20-three.diff").write_text(f"Requires: two, moe-dispatch\n\n{diff}")
    for name in ("two", "moe-dispatch"):
        reason = f"requires {name}, which is disabled"
        assert rows(sandbox, mine, DISABLE=name)[-1] == ("three", "disabled", reason)


def test_a_module_is_served_once_a_patch_ships_it(sandbox, mine):
    append(mine / "vllm/extra/new.py", "B = 1\n")
    assert "`Ships: vllm/extra/new.py`" in sandbox.refusal(PATCHES=mine)
    patch = mine / "10-two.patch"
    patch.write_text(f"Ships: vllm/extra/new.py\n{patch.read_text()}")
    assert served(sandbox, mine, "vllm/extra/new.py") == "B = 1\n"


def test_tests_and_docs_are_left_out_and_named(sandbox, mine):
    append(mine / "10-two.patch", one_line_diff("tests/test_a.py", "a", "b"))
    assert rows(sandbox, mine)[0] == ("two", "applied", "without tests/test_a.py")


def test_a_path_into_site_packages_is_understood(sandbox, mine):
    text = one_line_diff(f"usr/lib/python3.12/dist-packages/{FILE}", "A = 3", "A = 4")
    append(mine / "30-four.patch", text.replace(" a/", " /").replace(" b/", " /"))
    assert served(sandbox, mine) == "A = 4\n"


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("v1/worker/x.py", "a/{}", "b/{}"),
        ("v1/worker/x.py", "{}.orig", "{}"),
        ("v1/worker/x.py", "./{}", "./{}"),
        ("v1/worker/x.py", "before/{}", "after/{}"),
        ("benchmarks/x.py", "a/{}", "b/{}"),
        ("x.py", "a/{}", "b/{}"),
        ("x.py", "{}", "{}"),
    ],
)
def test_a_path_from_inside_the_package_is_understood(sandbox, mine, path, old, new):
    append(sandbox.site / "vllm" / path, "a\n")
    names = f"--- {old}\n+++ {new}\n".format(path, path)
    append(mine / "30-inside.patch", f"{names}@@ -1 +1 @@\n-a\n+b\n")
    assert served(sandbox, mine, f"vllm/{path}") == "b\n"


def test_a_new_file_alone_is_inside_the_package_only_if_its_directory_is(sandbox, mine):
    diff = "--- /dev/null\n+++ b/{}\n@@ -0,0 +1 @@\n+a\n".format
    for path in ("new.py", "scripts/new.py", "benchmarks/new.py"):
        (mine / "30-new.patch").write_text(diff(path))
        assert f"name it vllm/{path}" in sandbox.refusal(PATCHES=mine)
    (mine / "30-new.patch").write_text(diff("v1/new/x.py") + diff("tests/x.py"))
    assert served(sandbox, mine, "vllm/v1/new/x.py") == "a\n"
    assert rows(sandbox, mine)[-1] == ("new", "applied", "without tests/x.py")


def test_patches_that_the_release_has_are_upstream(sandbox, mine):
    (sandbox.site / FILE).write_text("A = 3\n")
    assert [row[1] for row in rows(sandbox, mine)] == ["upstream"] * 2
    (sandbox.site / FILE).write_text("A = 2\n")
    assert served(sandbox, mine) == "A = 3\n"


def test_an_older_release_gets_its_own_copy(sandbox, mine):
    append(mine / "base-version", "9.0.0\n")
    append(mine / "older-releases", f"{RELEASE}\n")
    append(mine / RELEASE / "20-three.diff", one_line_diff(FILE, "A = 2", "A = 5"))
    assert served(sandbox, mine) == "A = 5\n"


@pytest.mark.parametrize(
    ("file", "path", "expected"),
    [
        ("1-moe-dispatch.patch", FILE, "0002-moe-dispatch.patch and {}/1-moe-dispatch"),
        ("a,b.patch", FILE, "Rename {}/a,b.patch"),
        ("all.patch", FILE, "cannot be a patch's name"),
        ("x.patch", "csrc/ops.cu", "needs a rebuild"),
        ("x.patch", "cmake/utils.cmake", "needs a rebuild"),
        ("a\rb.patch", FILE, "cannot be a patch's name"),
        ("a\u2028b.patch", FILE, "cannot be a patch's name"),
        ("caf\udce9.patch", FILE, "cannot be a patch's name"),
        ("x.patch", "model_executor/x.py", "vllm/model_executor/x.py does not exist"),
        ("x.patch", "docs/../../x.py", "outside the vllm package"),
        ("x.patch", "docs/x.md", "changes nothing in the vllm package"),
        ("series", FILE, "series lists '--- a/"),
    ],
)
def test_a_bad_file_stops_start_up(sandbox, mine, file, path, expected):
    append(mine / file, one_line_diff(path, "A = 3", "A = 4"))
    assert expected.format(mine) in sandbox.refusal(PATCHES=mine)
    assert sandbox.status(PATCHES=mine, DISABLE="all")["digest"] is None


def test_a_set_that_would_be_skipped_in_silence_stops_start_up(sandbox, mine):
    (sandbox.root / "empty").mkdir()
    assert "holds no .patch" in sandbox.refusal(PATCHES="empty")
    for path in ("missing", mine / "10-two.patch"):
        assert "is not a directory" in sandbox.refusal(PATCHES=path)
    append(mine / "series", "10-two.patch\n")
    assert "does not list 20-three.diff" in sandbox.refusal(PATCHES=mine)
    (mine / "20-three.diff").rename(mine / "0-two.patch")  # Part of a listed name.
    assert "does not list 0-two.patch" in sandbox.refusal(PATCHES=mine)


def test_a_child_runs_the_same_sets_or_stops(sandbox, mine):
    sandbox.complete()
    before = snapshot(mine)
    child = "subprocess.run([sys.executable, '-c', 'import vllm.sample'], cwd='/')"
    code = f"""
import os, subprocess, sys, vllm.sample, vllm.envs
assert "VLLM_OVERLAY_PATCHES" in vllm.envs.environment_variables
print(vllm.sample.A, {child}.returncode)
os.remove("my patches/20-three.diff")
sys.exit({child}.returncode)
"""
    done = sandbox.python("-c", code, PATCHES="my patches", check=False)
    assert done.stdout.split()[-2:] == ["3", "0"], done.stderr
    assert "but its parent runs" in error_of(done)
    assert snapshot(mine).items() < before.items()
