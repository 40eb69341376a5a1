# SPDX-License-Identifier: Apache-2.0
"""`scripts/apply.sh`, forwards and in reverse."""

import os
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest

from tests.repos import MATH, append, commit, git, state
from tests.sandbox import (
    PATCHES,
    SERIES,
    clean_environment,
    error_of,
    replace,
    run,
    save_as_on_windows,
    snapshot,
)
from vllm_overlay.core.tree import MANIFEST

FP8 = "vllm/model_executor/layers/fused_moe/oracle/fp8.py"
SHIPPED = [path for patch in PATCHES for path in patch.ships]


def subjects(repo):
    return git(repo, "log", "--format=%s").splitlines()


def refusal(project, repo, *options, **env):
    before = state(repo)
    message = error_of(project.script("apply", *options, repo, check=False, **env))
    assert state(repo) == before
    return message


def test_a_whole_checkout_becomes_the_serve_time_tree_and_runs(
    project, whole_repo, tmp_path
):
    repo = tmp_path / "vllm"
    git(tmp_path, "clone", "--quiet", whole_repo, repo)
    project.script("apply", repo)
    assert len(subjects(repo)) == 1 + len(PATCHES)
    assert git(repo, "status", "--porcelain") == ""

    tree = Path(project.cli("build").stdout.strip())
    served, applied = snapshot(tree / "vllm"), snapshot(repo / "vllm")
    assert {f"vllm/{path}" for path in applied} >= {*SHIPPED} - {MANIFEST}
    assert [p for p in applied if p in served and applied[p] != served[p]] == []

    code = (
        "import sys, vllm.envs, vllm.overlay_ranks as ranks; "
        "print(vllm.__file__, vllm.envs.VLLM_OVERLAY_MOE_BACKEND, ranks.patch_set(), "
        "'vllm_overlay' in sys.modules)"
    )
    output = run(sys.executable, "-c", code, cwd=repo).stdout
    assert f"{repo}/vllm/__init__.py auto " in output
    assert output.endswith("with the patches built in False\n")


@pytest.mark.full
def test_a_wheel_from_an_unpacked_tree_holds_our_files(project, sdist, tmp_path):
    # With no git, only vLLM's package_data decides which data files get in.
    tree = tmp_path / "vllm"
    skipped = shutil.ignore_patterns("tests", "docs", "*.egg-info")
    shutil.copytree(sdist(SERIES.release()), tree, ignore=skipped)
    project.script("apply", tree)
    # No device code, and with no cargo on PATH, no Rust either.
    env = clean_environment(
        VLLM_TARGET_DEVICE="empty", PATH=Path(sys.executable).parent
    )
    code = "from setuptools import build_meta; print(build_meta.build_wheel('..'))"
    wheel = run(sys.executable, "-c", code, env=env, cwd=tree).stdout.split()[-1]
    # The others reach a wheel through CMake, which this build does not run.
    direct = {path for path in SHIPPED if "/third_party/patches/" not in path}
    assert direct <= set(zipfile.ZipFile(tmp_path / wheel).namelist())


def test_each_commit_holds_its_patch_and_a_second_run_changes_nothing(project, repo):
    project.script("apply", ".", cwd=repo)
    commits = git(repo, "rev-list", "--reverse", "HEAD").split()[1:]
    for patch, made in zip(PATCHES, commits, strict=True):
        files = git(repo, "diff-tree", "-r", "--name-only", f"{made}^", made).split()
        assert set(files) == {*patch.ships, *(diff.path for diff in patch.diffs)}
    before = state(repo)
    assert project.script("apply", repo).stdout.count("already applied") == len(PATCHES)
    assert state(repo) == before


def test_a_second_run_accepts_later_edits_to_our_files(project, repo):
    project.script("apply", repo)
    append(repo / "vllm/overlay_envs.py", "# mine\n")
    head = commit(repo)
    project.script("apply", repo)
    assert git(repo, "rev-parse", "HEAD") == head


def test_check_writes_nothing_at_all(project, repo):
    def everything():
        return {p: p.stat().st_mtime_ns for p in (repo, *repo.rglob("*"))}

    os.utime(repo / "README.md", (1, 1))  # `git status` would like to note that.
    before = everything()
    assert "would be applied" in project.script("apply", "--check", repo).stdout
    assert everything() == before


def test_only_brings_requirements_and_reverses_dependents(project, repo):
    project.script("apply", "--only", " overlay-hooks, ", repo)
    assert len(subjects(repo)) == 2
    project.script("apply", "--reverse", repo)
    project.script("apply", "--only", "moe-dispatch", repo)
    assert len(subjects(repo)) == 3
    project.script("apply", "--reverse", "--only", "overlay-hooks", repo)
    assert subjects(repo) == ["Start"]
    assert "--only names nope" in refusal(project, repo, "--only", "nope")


@pytest.mark.parametrize("options", [[], ["--check"]])
def test_a_conflict_in_a_later_patch_changes_nothing(project, repo, options):
    replace(repo / FP8, "    return make_moe_kernel(\n", "    return other(\n")
    commit(repo)
    message = refusal(project, repo, *options)
    assert "patch moe-dispatch does not apply" in message
    assert FP8 in message


@pytest.fixture
def foreground():
    """Undo `&` and nohup, whose ignored signals a child process would inherit."""
    signals = (signal.SIGINT, signal.SIGHUP)
    before = {each: signal.signal(each, signal.default_int_handler) for each in signals}
    yield
    for each, handler in before.items():
        signal.signal(each, handler)


@pytest.mark.usefixtures("foreground")
@pytest.mark.parametrize(
    "action",
    ["kill -INT $apply", "kill -TERM $apply", "kill -HUP $apply", "exit 1"],
)
def test_an_interrupt_or_a_failure_at_the_last_moment_changes_nothing(
    project, repo, action
):
    # Git runs this hook once, when the files are written and HEAD is about to move.
    hook = repo / ".git/hooks/reference-transaction"
    hook.write_text(
        '#!/bin/sh\ngrep -q refs/heads/main || exit 0\nrm "$0"\n'
        f"apply=$(cut -d' ' -f4 /proc/$PPID/stat)\n{action}\n"
    )
    hook.chmod(0o755)
    before = state(repo)
    assert project.script("apply", repo, check=False).returncode != 0
    assert not hook.exists()
    assert state(repo) == before
    assert not (repo / "vllm/model_executor/layers/fused_moe/dispatch").exists()
    project.script("apply", repo)


@pytest.mark.parametrize("how", ["edited", "staged", "in the way", "ignored"])
def test_uncommitted_work_is_refused(project, repo, how):
    path = "README.md" if how in ("edited", "staged") else SHIPPED[0]
    append(repo / path, "mine\n")
    if how == "staged":
        git(repo, "add", path)
    if how == "ignored":
        append(repo / ".git/info/exclude", f"{path}\n")
    assert f"uncommitted work: {path}" in refusal(project, repo)


def test_an_edit_that_git_is_told_to_overlook_survives(project, repo):
    git(repo, "update-index", "--assume-unchanged", FP8)
    append(repo / FP8, "# mine\n")
    assert FP8 in refusal(project, repo)


def test_unrelated_untracked_files_are_left_alone(project, repo):
    append(repo / "notes.txt", "mine\n")
    project.script("apply", repo)
    assert git(repo, "status", "--porcelain") == "?? notes.txt"


@pytest.mark.parametrize("kind", ["worktree", "shallow", "detached", "shallow later"])
def test_other_kinds_of_checkout(project, repo, tmp_path, kind):
    original, other = snapshot(repo), tmp_path / "other"
    if kind == "shallow later":
        project.script("apply", repo)
    if kind.startswith("shallow"):
        git(tmp_path, "clone", "--quiet", "--depth=1", repo.as_uri(), other)
    else:
        git(repo, "worktree", "add", *["--detach"] * (kind == "detached"), other)
    # As inside a hook of some other repository.
    project.script("apply", other, GIT_DIR=repo / ".git", GIT_INDEX_FILE="/nowhere")
    assert all((other / path).exists() for path in SHIPPED)
    assert git(other, "status", "--porcelain") == ""
    project.script("apply", "--reverse", other)
    assert snapshot(other) == original


def test_an_unpacked_tree_inside_another_repository(project, tree):
    git(tree.parent, "init", "--quiet")
    original = snapshot(tree)
    project.script("apply", tree)
    applied = snapshot(tree)
    assert set(applied) == {*original, *SHIPPED}
    assert not (tree / ".git").exists()
    project.script("apply", tree)
    assert snapshot(tree) == applied
    project.script("apply", "--reverse", tree)
    assert snapshot(tree) == original


def test_reverse_drops_commits_that_are_on_top(project, repo):
    before = state(repo)
    for options in ([], ["--reverse"], ["--reverse"]):
        project.script("apply", *options, repo)
    assert state(repo) == before


def test_reverse_keeps_later_commits(project, repo):
    expected = snapshot(repo)
    project.script("apply", repo)
    for path in (MATH, "vllm/envs.py"):
        append(repo / path, "# mine\n")
        expected[path] += b"# mine\n"
    mine = commit(repo)
    project.script("apply", "--reverse", repo)
    assert snapshot(repo) == expected
    assert mine in git(repo, "rev-list", "HEAD")
    project.script("apply", repo)
    assert all((repo / path).exists() for path in SHIPPED)


def test_reverse_does_not_rewrite_pushed_commits(project, repo):
    project.script("apply", repo)
    git(repo, "update-ref", "refs/remotes/origin/main", "HEAD")
    project.script("apply", "--reverse", repo)
    assert len(subjects(repo)) == 1 + 2 * len(PATCHES)


def test_reverse_refuses_to_lose_later_edits_to_our_files(project, repo):
    project.script("apply", repo)
    append(repo / "vllm/overlay_envs.py", "# mine\n")
    commit(repo)
    assert "vllm/overlay_envs.py" in refusal(project, repo, "--reverse")


def test_an_older_release_of_the_patches_is_reversed_and_replaced(project, repo):
    project.script("apply", repo)
    append(project.root / "overlay/vllm/overlay_envs.py", "# newer\n")
    assert "take it out with --reverse" in refusal(project, repo)
    project.script("apply", "--reverse", repo)
    project.script("apply", repo)
    assert (repo / "vllm/overlay_envs.py").read_text().endswith("# newer\n")


def test_patches_saved_on_windows_make_the_same_commits(project, repo):
    def applied():
        project.script("apply", repo)
        found = git(repo, "log", "--format=%T %an %ad %B")
        project.script("apply", "--reverse", repo)
        return found

    expected = applied()
    save_as_on_windows(project.root / "patches")
    assert applied() == expected


def test_a_directory_that_is_not_vllm_is_refused(project, tmp_path):
    for path in (tmp_path / "missing", project.root / "overlay"):
        done = project.script("apply", path, check=False)
        assert "is not a vLLM source tree" in error_of(done)


def test_a_patch_that_fits_both_ways_is_applied_once(project, repo):
    old, new = (f"a\nb\nc\n{line}\nd\ne\nf\n" for line in ("old", "new"))
    append(repo / MATH, old + new + old)
    commit(repo)
    replace(repo / MATH, old, new)
    append(project.root / "patches/0099-twin.patch", f"{git(repo, 'diff')}\n")
    append(project.root / "patches/series", "0099-twin.patch\n")
    git(repo, "checkout", ".")
    for outcome in ("applied", "already applied"):
        done = project.script("apply", "--only", "twin", repo)
        assert done.stdout == f"twin: {outcome}\n"
        assert (repo / MATH).read_text().endswith(new + new + old)


def test_commits_are_signed_if_git_is_set_to(project, repo, tmp_path):
    git(repo, "config", "commit.gpgSign", "yes")
    git(repo, "config", "gpg.program", "false")
    assert "sign" in refusal(project, repo, "--only", "overlay-hooks")

    if not shutil.which("ssh-keygen"):
        pytest.skip("needs ssh-keygen")
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "key")
    git(repo, "config", "gpg.format", "ssh")
    git(repo, "config", "user.signingKey", tmp_path / "key")
    project.script("apply", "--only", "overlay-hooks", repo)
    assert "BEGIN SSH SIGNATURE" in git(repo, "cat-file", "commit", "HEAD")
