# SPDX-License-Identifier: Apache-2.0
"""`apply`, `export`, `rebase` and `follow`, with a private patch set."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.repos import append, commit, git, make_repo, one_line_diff
from tests.sandbox import RELEASE, error_of, replace, snapshot
from tests.vllm_overlay.carry.drift import Drift, workspace_of
from vllm_overlay.core.output import locked

LIMIT, TOOL = "vllm/limit.py", "vllm/tool.sh"
MOVE = f"""diff --git a/{TOOL} b/vllm/moved.sh
old mode 100644
new mode 100755
rename from {TOOL}
rename to vllm/moved.sh
"""


@pytest.fixture
def drift(project, repo):
    append(repo / LIMIT, "LIMIT = 1\n")
    append(repo / TOOL, "true\n")
    commit(repo)
    return Drift(project, repo)


@pytest.fixture
def mine(project, tmp_path):
    """Its files are as people write them: no prefix, no message, and with tests."""
    directory = tmp_path / "their repository/my patches"
    diff = one_line_diff(LIMIT, "LIMIT = 1", "LIMIT = 2")
    diff = diff.replace(" a/", " ").replace(" b/", " ")
    tests = one_line_diff("tests/a.py", "a", "b")
    append(directory / "Big limit.diff", f"Requires: first\n\n{diff}{tests}")
    append(directory / "move.patch", MOVE)
    project.variables["VLLM_OVERLAY_PATCHES"] = directory
    return directory


def test_a_patch_from_inside_the_package_is_carried_too(drift, mine, tmp_path):
    project, repo = drift.project, drift.upstream
    for file in mine.iterdir():
        file.write_text(file.read_text().replace("vllm/", ""))
    project.script("apply", repo)
    assert (repo / LIMIT).read_text() == "LIMIT = 2\n"
    assert (repo / "vllm/moved.sh").exists()
    git(repo, "commit", "--amend", "--message", "Other words\n\nOverlay-Patch: move")
    project.cli("export", repo)
    assert "Other words" in (mine / "move.patch").read_text()
    project.cli("export", "--mailbox", tmp_path / "out")
    assert "rename to vllm/moved.sh" in max((tmp_path / "out").iterdir()).read_text()


def test_a_new_commit_spares_a_patch_that_is_commented_out(drift, mine):
    append(mine / "0001-fix.patch", "Work in progress\n")
    append(mine / "series", "Big limit.diff\nmove.patch\n# 0001-fix.patch\n")
    drift.project.script("apply", drift.upstream)
    append(drift.upstream / "vllm/fix.py", "a = 1\n")
    commit(drift.upstream, "Fix")
    done = drift.project.cli("export", drift.upstream, check=False)
    assert "0001-fix.patch is commented out" in error_of(done)
    assert (mine / "0001-fix.patch").read_text() == "Work in progress\n"


def test_exports_at_the_same_time_both_arrive(drift, mine, tmp_path):
    checkouts = []
    drift.project.script("apply", drift.upstream)
    for name in ("one", "two"):
        checkouts.append(shutil.copytree(drift.upstream, tmp_path / name))
        append(checkouts[-1] / f"vllm/{name}.py", f"{name} = 1\n")
        commit(checkouts[-1], name)
    with ThreadPoolExecutor() as pool:
        with locked(mine):  # Both get as far as they can without it.
            runs = pool.map(partial(drift.project.cli, "export"), checkouts)
            time.sleep(4)
        list(runs)
    series = (mine / "series").read_text()
    assert "one.patch" in series and "two.patch" in series


def install(project):
    """Lay the project out as pip does."""
    bundle = project.root / "overlay/vllm_overlay/_bundled"
    (bundle / "overlay").mkdir(parents=True)
    shutil.move(project.root / "overlay/vllm", bundle / "overlay/vllm")
    shutil.move(project.root / "patches", bundle)


@pytest.mark.parametrize("with_git", [True, False])
def test_apply_and_reverse(drift, mine, with_git):
    project, repo = drift.project, drift.upstream
    if not with_git:
        shutil.rmtree(repo / ".git")
    before = snapshot(repo)
    project.script("apply", "--only", "third", repo)
    done = project.script("apply", "--only", "move", repo)
    assert done.stdout == "move: applied\n"
    assert os.access(repo / "vllm/moved.sh", os.X_OK)
    assert "move: already applied" in project.script("apply", repo).stdout
    assert (repo / LIMIT).read_text() == "LIMIT = 2\n"
    project.script("apply", "--reverse", repo)
    assert snapshot(repo) == before
    assert not os.access(repo / TOOL, os.X_OK)


def test_export_writes_only_what_changed_and_only_to_its_set(drift, mine, tmp_path):
    project, repo = drift.project, drift.upstream
    install(project)
    ours, before = project.files(), snapshot(mine)
    project.script("apply", repo)
    assert "Nothing changed" in project.cli("export", repo).stdout

    append(repo / "vllm/moved.sh", "false\n")
    commit(repo, git(repo, "log", "-1", "--format=%B"), "--amend")
    append(repo / "vllm/new.py", "")
    append(repo / "vllm/new.bin", "\0")
    commit(repo, "Add a module")
    project.cli("export", repo)
    assert project.files() == ours
    assert {path for path, _ in snapshot(mine).items() - before.items()} == {
        *("move.patch", "0001-add-a-module.patch", "series", "vllm/new.bin")
    }
    expected = git(repo, "rev-parse", "HEAD^{tree}")
    git(repo, "reset", "--hard", f"v{RELEASE}")
    project.cli("export", "--mailbox", tmp_path / "mail")
    git(repo, "am", *sorted(tmp_path.glob("mail/*")))
    assert git(repo, "rev-parse", "HEAD^{tree}") == expected
    git(repo, "reset", "--hard", f"v{RELEASE}")
    project.script("apply", repo)
    assert git(repo, "rev-parse", "HEAD^{tree}") == expected


def test_one_rebase_moves_every_set_and_says_what_can_go(drift, mine):
    replace(drift.upstream / LIMIT, "1", "2")
    drift.release()
    before = snapshot(mine)
    done = drift.rebase("v9.0.0", "--write")
    assert drift.states() == ["clean"] * 3 + ["upstream", "clean"], done.stderr
    assert "Big limit can go: v9.0.0 has it" in done.stdout
    assert snapshot(mine) == {
        "move.patch": before["move.patch"],
        f"{RELEASE}/Big limit.diff": before["Big limit.diff"],
        "base-version": b"9.0.0\n",
        "older-releases": f"{RELEASE}\n".encode(),
        "upstreamed": b"Big limit\n",
    }
    assert (drift.applied() / "vllm/moved.sh").exists()


def test_with_a_newer_installed_overlay_only_the_private_set_moves(drift, mine):
    project, repo = drift.project, drift.upstream
    replace(repo / LIMIT, "1", "10")
    drift.release()
    project.script(
        "rebase", "--upstream", repo, "--write", "v9.0.0", VLLM_OVERLAY_PATCHES=""
    )
    install(project)
    ours, before = project.files(), snapshot(mine)

    done = drift.rebase("v9.0.0", "--write")
    assert (list(drift.rows()), drift.states()) == (
        ["Big limit", "move"],
        ["conflicting", "clean"],
    )
    assert snapshot(mine) == before
    (workspace_of(done) / LIMIT).write_text("LIMIT = 20\n")
    git(workspace_of(done), "add", LIMIT)
    assert drift.rebase("--continue", "--write").returncode == 0
    assert project.files() == ours
    assert (mine / RELEASE / "Big limit.diff").read_bytes() == before["Big limit.diff"]
    assert (drift.applied() / LIMIT).read_text() == "LIMIT = 20\n"

    drift.release("v10.0.0")
    assert "install a newer one" in error_of(drift.rebase("v10.0.0", "--write"))


def test_follow_makes_a_change_to_the_private_sets_repository(drift, mine, tmp_path):
    project, repo = drift.project, drift.upstream
    drift.release()
    project.script(
        "rebase", "--upstream", repo, "--write", "v9.0.0", VLLM_OVERLAY_PATCHES=""
    )
    install(project)
    drift.release("v10.0.0")  # The installed overlay does not serve it.
    before = snapshot(make_repo(mine.parent))
    project.script("follow", "--upstream", repo, "--save", tmp_path / "finding.json")
    finding = json.loads((tmp_path / "finding.json").read_text())
    assert (finding["tag"], finding["passed"]) == ("v9.0.0", True)
    assert "+++ b/my patches/base-version" in finding["diff"]
    assert "No test ran" in finding["body"]
    assert snapshot(mine.parent) == before
