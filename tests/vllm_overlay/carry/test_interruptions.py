# SPDX-License-Identifier: Apache-2.0
"""After `kill -9` at any write, a rerun finishes. A full disk changes nothing."""

import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.marks import full
from tests.repos import MATH, append, commit, git, state
from tests.sandbox import error_of, replace, run, snapshot
from tests.vllm_overlay.carry.drift import HELPER, HOOK, HOOKED, Drift, workspace_of
from vllm_overlay.carry.repository.transaction import all_or_nothing

FAULTY = Path(__file__).with_name("faulty.py")


@pytest.fixture
def drift(project, repo):
    return Drift(project, repo)


def unpacked(drift):
    shutil.rmtree(drift.upstream / ".git")
    return checkout(drift)


def checkout(drift):
    return drift.upstream, ("apply", drift.upstream)


def export(drift):
    drift.project.script("apply", drift.upstream)
    append(drift.upstream / MATH, "# new\n")
    append(drift.upstream / "vllm/new/module.py", "")
    commit(drift.upstream)
    return drift.project.root, ("export", drift.upstream)


def rebase(drift):
    replace(drift.upstream / MATH, HOOKED, f"# moved\n{HOOKED}")
    drift.release()
    return drift.project.root, (
        "rebase",
        "--upstream",
        drift.upstream,
        "--write",
        "v9.0.0",
    )


def resolved(drift):
    """A rebase with work done by hand, which a rerun must not lose."""
    drift.conflict()
    drift.release()
    workspace = workspace_of(drift.rebase("v9.0.0"))
    git(workspace, "checkout", "--ours", MATH)
    replace(workspace / MATH, HOOKED, HOOKED + HOOK)
    append(workspace / HELPER, "# resolved\n")
    git(workspace, "add", "--all")
    return drift.project.root, ("rebase", "--continue", "--write")


class Trial:
    """Runs a command again and again from the same start."""

    def __init__(self, drift, scenario, root):
        self.project, self.saved = drift.project, root / "saved"
        self.directory, self.arguments = scenario(drift)
        self.parts = [
            p
            for p in (self.project.root, self.project.cache, drift.upstream)
            if p.exists()
        ]
        self.saved.mkdir()
        run("cp", "-a", *self.parts, self.saved)
        self.before = self.files()
        self.writes = int(self.run("kill", 0).stdout.split()[-1])
        self.after = self.files()
        assert self.writes > 5 and self.after != self.before

    def files(self):
        return snapshot(self.directory)

    def run(self, fault, number):
        run("rm", "-rf", self.project.cache, *self.parts)
        run("cp", "-a", *self.saved.iterdir(), self.saved.parent)
        env = self.project.environment(PYTHONPATH=self.project.root / "overlay")
        command = (FAULTY, fault, number, self.directory, *self.arguments)
        return run(sys.executable, *command, env=env, cwd="/", check=False)


@pytest.mark.parametrize(
    ("scenario", "stride"),
    [
        (unpacked, 1),
        *((scenario, 6) for scenario in (checkout, export)),
        *(full(scenario, 1) for scenario in (checkout, export, rebase, resolved)),
    ],
)
def test_a_rerun_finishes_after_a_kill(drift, tmp_path, scenario, stride):
    trial = Trial(drift, scenario, tmp_path)
    for number in range(trial.writes, 0, -stride):
        assert trial.run("kill", number).returncode == -signal.SIGKILL
        drift.project.cli(*trial.arguments)
        assert trial.files() == trial.after, number


@pytest.mark.parametrize(
    ("scenario", "stride"), [(unpacked, 2), (checkout, 3), full(export, 1)]
)
def test_a_full_disk_changes_nothing(drift, tmp_path, scenario, stride):
    trial, refused = Trial(drift, scenario, tmp_path), 0
    for number in range(1, trial.writes, stride):
        done = trial.run("full", number)
        assert trial.files() == (trial.before if done.returncode else trial.after)
        refused += done.returncode and "Nothing changed" in error_of(done)
    assert refused > 1


def test_a_file_that_git_wrote_only_in_part_leaves_no_trace(tmp_path):
    append(file := tmp_path / "file", "old\n")
    change = all_or_nothing([file], home=tmp_path, contents={file: b"new and long\n"})
    with pytest.raises(OSError, match="full"), change:
        file.unlink()
        append(file, "new a")
        raise OSError("full")
    assert snapshot(tmp_path) == {"file": b"old\n"}


def test_with_no_home_a_file_that_was_written_into_is_restored(tmp_path):
    append(file := tmp_path / "file", "old\n")
    with pytest.raises(OSError, match="full"), all_or_nothing([file]):
        append(file, "more")
        raise OSError("full")
    assert snapshot(tmp_path) == {"file": b"old\n"}


@pytest.mark.parametrize("action", ["kill -KILL 0", "exit 1"])
@pytest.mark.parametrize("when", ["a file", "prepared", "committed"])
def test_git_stops_while_it_checks_the_patches_out(drift, action, when):
    project, repo = drift.project, drift.upstream
    expected, before = snapshot(drift.applied()), state(repo)
    once = f'rm "$0"\n{action}\n'
    if when == "a file":
        append(script := repo / ".git/smudge", f"#!/bin/sh\n{once}")
        append(repo / ".git/info/attributes", f"{MATH} filter=x\n")
        smudge = "test -e .git/smudge || exec cat; .git/smudge"
        for name, value in {"smudge": smudge, "clean": "cat", "required": "1"}.items():
            git(repo, "config", f"filter.x.{name}", value)
    else:
        wanted = f'[ "$1" = {when} ] && grep -q refs/heads/main || exit 0'
        script = repo / ".git/hooks/reference-transaction"
        append(script, f"#!/bin/sh\n{wanted}\n{once}")
    script.chmod(0o755)
    command = ("setsid", "--wait", project.root / "scripts/apply.sh", repo)
    done = run(*command, env=project.environment(), check=False)
    assert not script.exists()
    if done.returncode == 1:
        assert state(repo) == before
    project.script("apply", repo)
    assert (snapshot(repo), git(repo, "status", "--porcelain")) == (expected, "")
    assert not list(repo.glob(".git/**/*.lock"))


def test_a_half_written_set_is_not_served_and_later_edits_are_kept(drift, tmp_path):
    trial, series = (
        Trial(drift, export, tmp_path),
        drift.project.root / "patches/series",
    )
    for number in range(trial.writes, 0, -1):
        trial.run("kill", number)
        if list(trial.directory.glob(".vllm-overlay-journal/plan.json")):
            break
    assert "Run that `export`" in error_of(drift.project.cli("status", check=False))
    append(series, "# mine\n")
    assert "series.edited" in drift.project.cli(*trial.arguments).stderr
    assert series.with_suffix(".edited").read_text().endswith("# mine\n")


def test_a_rebase_that_is_killed_while_it_merges_loses_no_patch(drift):
    _, arguments = resolved(drift)
    kill = "import os, sys; from vllm_overlay.carry.rebasing import trial; "
    kill += "trial._check_api = lambda *_: os.kill(os.getpid(), 9); "
    kill += "from vllm_overlay.commands.cli import main; main(sys.argv[1:])"
    env = drift.project.environment(PYTHONPATH=drift.project.root / "overlay")
    done = run(sys.executable, "-c", kill, *arguments, env=env, check=False)
    assert done.returncode == -signal.SIGKILL
    drift.rebase(*arguments[1:])
    assert drift.states() == ["merged", "clean", "clean"]
