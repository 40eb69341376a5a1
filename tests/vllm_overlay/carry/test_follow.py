# SPDX-License-Identifier: Apache-2.0
"""What the scheduled workflow runs, against local repositories and a mock `gh`."""

import json
import os
import sys

import pytest
import yaml

from tests.repos import VERSION, append, commit, git, make_repo
from tests.sandbox import ROOT, error_of, run
from tests.vllm_overlay.carry.drift import Drift
from vllm_overlay.carry.follow import newest_tag

GH = """
import json, pathlib, sys
file = pathlib.Path(sys.argv[0]).with_name("created.json")
created = json.loads(file.read_text())
kind, verb, *options = sys.argv[1:]
if verb == "list":
    rows = [{"title": x["--title"], "number": n} for n, x in enumerate(created)
            if x["kind"] == kind and ("all" in options or "--comment" not in x)]
    print(json.dumps([{key: x[key] for key in options[-1].split(",")} for x in rows]))
elif verb in ("edit", "close"):
    created[int(options[0])][options[1]] = options[2]
    file.write_text(json.dumps(created))
else:
    new = {"kind": kind} | dict(zip(options[::2], options[1::2]))
    file.write_text(json.dumps([*created, new]))
"""
# Stands for the test suite, which cannot run inside itself.
TEST = """#!/bin/sh
echo "testing $(cat patches/base-version), token=$GH_TOKEN, path=$PYTHONPATH."
touch left-over
exit "$VERDICT"
"""


class Site:
    def __init__(self, drift, root):
        self.drift, self.project = drift, drift.project
        self.bin, self.origin = root / "bin", root / "origin.git"
        self.bin.mkdir()
        (self.bin / "gh").write_text(f"#!{sys.executable}{GH}")
        (self.bin / "gh").chmod(0o755)
        (self.bin / "created.json").write_text("[]")
        (self.project.root / "scripts/test.sh").write_text(TEST)
        git(root, "clone", "--bare", make_repo(self.project.root), self.origin)
        git(self.project.root, "remote", "add", "origin", self.origin)

    def follow(self, *options, verdict=0):
        """Return everything that has been opened so far."""
        before = self.project.files()
        self.done = self.project.script(
            "follow",
            "--upstream",
            self.drift.upstream,
            *options,
            check=bool(options),
            PATH=f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            GH_TOKEN="secret",
            VERDICT=verdict,
        )
        assert self.project.files() == before
        return json.loads((self.bin / "created.json").read_text())

    def publish(self, file):
        """As the workflow's second job does, with none of the installed packages."""
        path = f"{self.bin}{os.pathsep}{os.environ['PATH']}"
        env = self.project.environment(PATH=path, PYTHONPATH="overlay")
        command = (sys.executable, "-BPS", "-m", "vllm_overlay", "publish", file)
        self.done = run(*command, env=env, cwd=self.project.root, check=False)
        return json.loads((self.bin / "created.json").read_text())

    def branches(self):
        return git(self.origin, "branch", "--format=%(refname:short)").split()


@pytest.fixture
def site(project, repo, tmp_path):
    return Site(Drift(project, repo), tmp_path)


def test_the_newest_final_release_is_chosen():
    tags = ["v0.9.0", "v0.35.0", "v0.100.0", "v0.36.0", "v0.101.0rc1", "nightly"]
    assert newest_tag(tags, "0.35.0") == "v0.100.0"
    assert newest_tag(tags, "0.100.0") is None


def test_nothing_new_opens_nothing(site):
    site.drift.release("v9.0.0rc1")
    assert site.follow("--publish") == []
    assert "No release is newer" in site.done.stdout


def test_a_release_that_passes_becomes_one_pull_request(site):
    site.drift.release()
    assert (site.follow(), site.branches()) == ([], ["main"])
    (request,) = site.follow("--publish")
    assert "testing 9.0.0, token=, path=." in site.done.stdout
    assert (request["kind"], request["--title"]) == ("pr", "Rebase onto vLLM v9.0.0")
    assert "| first  | clean" in request["--body"]
    branch = request["--head"]
    assert git(site.origin, "diff", "--name-only", "main", branch).split() == [
        "overlay/vllm_overlay/__init__.py",
        "patches/base-version",
        "patches/older-releases",
    ]
    assert site.follow("--publish") == [request]


def test_a_conflict_becomes_one_issue(site):
    site.drift.conflict()
    site.drift.release()
    (issue,) = site.follow("--publish")
    assert issue["kind"] == "issue"
    assert "conflicting" in issue["--body"]
    assert (site.follow("--publish"), site.branches()) == ([issue], ["main"])


def test_failing_tests_become_an_issue_and_are_tried_again(site):
    site.drift.release()
    (issue,) = site.follow("--publish", verdict=1)
    assert "testing 9.0.0" in issue["--body"]
    assert [each["kind"] for each in site.follow("--publish")] == ["issue", "pr"]


def test_a_second_job_publishes_what_the_first_saved(site, tmp_path):
    file = tmp_path / "finding.json"
    assert site.follow("--save", file) == site.publish(file) == []
    site.drift.release()
    assert site.follow("--save", file) == []
    saved = json.loads(file.read_text())

    new = "--- /dev/null\n+++ b/.github/workflows/x.yml\n@@ -0,0 +1 @@\n+on: push\n"
    for tampered, expected in (
        ({"diff": new}, "changes .github/workflows/x.yml"),
        ({"tag": "v1/../main"}, "is not what"),
        ({"body": None}, "is not what"),
    ):
        file.write_text(json.dumps(saved | tampered))
        assert (site.publish(file), site.branches()) == ([], ["main"])
        assert expected in error_of(site.done)

    file.write_text(json.dumps(saved))
    (request,) = site.publish(file)
    assert "testing" not in site.done.stdout
    assert (
        git(site.origin, "show", f"{request['--head']}:patches/base-version") == "9.0.0"
    )
    assert site.publish(file) == [request]


def test_drift_on_the_main_branch_is_kept_in_one_issue(site, tmp_path):
    upstream, file = site.drift.upstream, tmp_path / "finding.json"
    assert site.follow("--main", "--publish") == []
    site.drift.conflict()
    commit(upstream)
    site.follow("--main", "--save", file)
    (issue,) = site.publish(file)
    assert "main branch" in issue["--title"]
    assert "| first  | conflicting" in issue["--body"]

    append(upstream / VERSION, "# theirs\n")
    commit(upstream)
    (issue,) = site.follow("--main", "--publish")
    assert "| third  | conflicting" in issue["--body"]

    git(upstream, "reset", "--hard", "HEAD~2")
    (issue,) = site.follow("--main", "--publish")
    assert "| first  | clean" in issue["--comment"]
    assert "testing" not in site.done.stdout and site.branches() == ["main"]


def test_the_job_that_can_write_runs_only_publish():
    workflow = yaml.safe_load((ROOT / ".github/workflows/follow-vllm.yml").read_text())
    first, second = workflow["jobs"].values()
    assert (workflow["permissions"], first["permissions"]) == ({}, {"contents": "read"})
    assert first["strategy"]["matrix"] == {"target": ["release", "main"]}
    assert "token" not in str(first).lower()
    (script,) = (step["run"] for step in second["steps"] if "run" in step)
    assert [line.split('"')[0].strip() for line in script.splitlines()] == [
        "gh auth setup-git",
        "python -P -m vllm_overlay publish",
    ]
