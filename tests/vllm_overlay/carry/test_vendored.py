# SPDX-License-Identifier: Apache-2.0
"""A rebase checks the hunks for MSA against the target's wheel."""

import json
import zipfile

import pytest

from tests.repos import append, commit, git
from tests.sandbox import INSTALLED_FILES, SERIES, STOCK


@pytest.fixture
def rebase(project, repo, tmp_path):
    """Rebase onto a release 9.0.0, whose wheel holds the installed files, edited."""
    (project.root / "patches/series").write_text("0003-msa-planner.patch\n")
    git(repo, "tag", f"v{SERIES.release()}")
    commit(repo, "Next", "--allow-empty")
    git(repo, "tag", "v9.0.0")
    index = tmp_path / "index/vllm"
    index.mkdir(parents=True)
    wheel, report = index / "vllm-9.0.0-py3-none-any.whl", tmp_path / "report.json"

    def run(edit, *more):
        link = f'<a href="{wheel.name}">{wheel.name}</a>' if edit else ""
        (index / "index.html").write_text(link)
        with zipfile.ZipFile(wheel, "w") as archive:
            for path in INSTALLED_FILES if edit else ():
                archive.writestr(path, edit((STOCK.parent / path).read_text()))
        options = ("--report", report, "--upstream", repo, *more, "v9.0.0")
        url = index.parent.as_uri()
        done = project.script("rebase", *options, check=False, PIP_INDEX_URL=url)
        rows = {row["name"]: row for row in json.loads(report.read_text())["patches"]}
        return done, rows["msa-planner"]

    return run


@pytest.mark.full
def test_hunks_that_have_only_moved_need_no_work(rebase):
    _, row = rebase(lambda text: "\n\n" + text)
    assert (row["needs_work"], row["problems"], row["notes"]) == (False, [], [])


@pytest.mark.full
def test_a_hunk_that_the_wheel_lacks_is_named(rebase):
    done, row = rebase(lambda text: text.replace("int u = 0;", "int u{};"))
    assert done.returncode == 1 and row["needs_work"]
    (problem,) = row["problems"]
    assert problem["file"].endswith("fmha_sm100/0001-fast-plan.patch")
    assert "wheel of vLLM 9.0.0, hunk 4 of" in problem["message"]


@pytest.mark.full
def test_a_release_with_no_wheel_yet_is_not_written(rebase, project):
    before = project.files()
    done, row = rebase(None, "--write")
    assert (done.returncode, row["needs_work"], project.files()) == (1, True, before)
    (problem,) = row["problems"]
    assert "not checked: cannot read a wheel of vLLM 9.0.0" in problem["message"]


@pytest.mark.full
def test_a_target_that_holds_the_package_needs_no_wheel(rebase, repo):
    for path in (path for path in INSTALLED_FILES if "third_party" in path):
        append(repo / path, (STOCK.parent / path).read_text())
    commit(repo)
    git(repo, "tag", "--force", "v9.0.0")
    _, row = rebase(None)
    assert not any("third_party" in each["file"] for each in row["problems"])
    assert row["notes"] == []
