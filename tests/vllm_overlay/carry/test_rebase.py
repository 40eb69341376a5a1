# SPDX-License-Identifier: Apache-2.0
"""`scripts/rebase.sh`: each outcome, resolving by hand, and real drift."""

import json
import os
import re
import shutil

import pytest

from tests.repos import MATH, VERSION, append, commit, git, make_repo
from tests.sandbox import RELEASE, SERIES, error_of, replace
from tests.vllm_overlay.carry.drift import (
    BASE_TAG,
    HELPER,
    HOOK,
    HOOKED,
    Drift,
    workspace_of,
)
from vllm_overlay.carry import rebase
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.series import Series

ROCM = "vllm/v1/attention/ops/rocm_aiter_mla_sparse.py"
FP8 = "vllm/model_executor/layers/fused_moe/oracle/fp8.py"
RUNNERS = (
    "vllm/v1/worker/gpu/model_runner.py",
    "vllm/model_executor/layers/fused_moe/runner/moe_runner.py",
)
CONFLICT = re.compile(r"<{7} .*?\n(.*?)\|{7} .*?={7}\n(.*?)>{7} .*?\n", re.DOTALL)
real_drift = pytest.mark.skipif(
    RELEASE != "0.35.0", reason="describes the drift from 0.35.0"
)


@pytest.fixture
def drift(project, repo):
    return Drift(project, repo)


def resolve(workspace, path=MATH, keep=r"\1\2"):
    file = workspace / path
    file.write_text(CONFLICT.sub(keep, file.read_text()))
    git(workspace, "add", path)


def test_only_write_changes_the_project(drift):
    # Two lines above the hook: too near for an exact match, but no conflict.
    replace(drift.upstream / MATH, f"\n\n{HOOKED}", f"\n# near\n\n{HOOKED}")
    drift.release()
    before = drift.project.files()
    assert drift.rebase("v9.0.0").returncode == 0
    assert drift.states() == ["merged", "clean", "clean"]
    assert drift.project.files() == before

    assert drift.rebase("--write", "v9.0.0").returncode == 0
    after = drift.project.files()
    assert {path for path in after if after[path] != before.get(path)} == {
        "patches/base-version",
        "patches/older-releases",
        "patches/0001-first.patch",
        f"patches/{RELEASE}/0001-first.patch",
        "overlay/vllm_overlay/__init__.py",
    }
    assert (
        after[f"patches/{RELEASE}/0001-first.patch"]
        == before["patches/0001-first.patch"]
    )
    assert after["patches/base-version"] == b"9.0.0\n"
    assert HOOK in (drift.applied() / MATH).read_text()


def test_it_goes_on_past_a_conflict_and_reports_every_patch(drift):
    drift.conflict()
    drift.release()
    before = drift.project.files()
    done = drift.rebase("--write", "v9.0.0")
    assert done.returncode == 1
    assert drift.states() == ["conflicting", "blocked", "clean"]
    (conflict,) = drift.rows()["first"]["conflicts"]
    assert (conflict["file"], conflict["hunks"]) == (MATH, [1])
    assert drift.rows()["second"]["blocked_by"] == ["first"]
    assert f"first: {MATH} hunk 1: " in done.stdout
    assert drift.project.files() == before


def test_it_follows_a_renamed_file_and_reports_a_removed_one(drift):
    git(drift.upstream, "mv", VERSION, "vllm/about.py")
    (drift.upstream / "vllm/envs.py").unlink()
    drift.release()
    drift.rebase("v9.0.0")
    assert drift.states() == ["clean", "conflicting", "merged"]
    assert "removed" in drift.rows()["second"]["conflicts"][0]["reason"]


def test_a_patch_that_upstream_took_is_dropped_and_its_name_stays_valid(drift):
    git(drift.upstream, "cherry-pick", "--no-commit", drift.first)
    append(drift.upstream / HELPER, "# polished by upstream\n")
    drift.release()
    append(make_repo(drift.project.root) / "overlay" / HELPER, "# unsaved\n")
    assert drift.rebase("--write", "v9.0.0").returncode == 0
    assert drift.states() == ["upstream", "clean", "clean"]
    # The older release still needs the patch and its module.
    assert (drift.project.root / "overlay" / HELPER).read_text().endswith("# unsaved\n")
    assert not (drift.project.root / "patches/0001-first.patch").exists()
    assert (drift.project.root / f"patches/{RELEASE}/0001-first.patch").exists()
    append(drift.upstream / "vllm/_version.py", "__version__ = '9.0.0'\n")
    done = drift.project.cli(
        "status",
        "--json",
        path=[drift.upstream],
        VLLM_OVERLAY_DISABLE="first",
    )
    rows = json.loads(done.stdout)["patches"]
    assert [row["state"] for row in rows] == ["upstream", "applied", "applied"]
    assert (drift.applied() / VERSION).read_text().endswith("# third\n")


def test_modules_that_no_release_needs_any_more_must_be_committed(drift):
    git(drift.upstream, "cherry-pick", "--no-commit", drift.first)
    drift.release()
    append(make_repo(drift.project.root) / "overlay" / HELPER, "# unsaved\n")
    in_place = ("--write", "--version", RELEASE, "v9.0.0")
    assert "uncommitted changes" in error_of(drift.rebase(*in_place))
    commit(drift.project.root)
    assert drift.rebase(*in_place).returncode == 0
    assert not (drift.project.root / "overlay" / HELPER).exists()


def test_it_says_what_it_is_doing(drift):
    drift.release()
    progress = drift.rebase("v9.0.0").stderr
    assert "Merging second..." in progress
    assert "Checking the API of third (3/3)..." in progress


@pytest.mark.full
def test_a_name_that_only_a_check_uses_is_verified_too(drift):
    check = "overlay/vllm_overlay/suites/third/check.py"
    code = (
        '"""For `third`."""\nfrom vllm.utils import math_utils\n\nmath_utils.round_up\n'
    )
    append(drift.project.root / check, code)
    replace(drift.upstream / MATH, "def round_up(", "def rounded_up(")
    drift.release()
    done = drift.rebase("--write", "v9.0.0")
    (problem,) = drift.rows()["third"]["problems"]
    assert (done.returncode, problem["file"], problem["line"]) == (1, check, 4)
    replace(drift.project.root / check, "round_up", "cdiv")
    assert drift.rebase("--continue", "--write").returncode == 0


@pytest.mark.parametrize("own_commit", [False, True])
def test_conflicts_are_resolved_by_hand_one_after_another(drift, own_commit):
    drift.conflict()
    append(drift.upstream / VERSION, "# theirs\n")
    drift.release()
    workspace = workspace_of(drift.rebase("v9.0.0"))
    assert drift.states() == ["conflicting", "blocked", "conflicting"]
    assert "still unmerged" in error_of(drift.rebase("--continue"))
    git(workspace, "add", MATH)
    assert "conflict markers" in error_of(drift.rebase("--continue"))
    resolve(workspace)
    if own_commit:
        commit(workspace, "Resolved")
    assert "has your edits" in error_of(drift.rebase("v9.0.0"))

    assert drift.rebase("--continue", "--write").returncode == 1
    assert drift.states() == ["merged", "clean", "conflicting"]
    resolve(workspace, VERSION)
    assert drift.rebase("--continue").returncode == 0
    assert drift.rebase("--continue", "--write").returncode == 0
    assert drift.states() == ["merged", "clean", "merged"]
    applied = drift.applied()
    assert "# theirs\n" + HOOK in (applied / MATH).read_text()
    assert git(applied, "log", "-3", "--format=%s") == "Third\nSecond\nFirst"
    assert "no rebase is in progress" in error_of(drift.rebase("--continue"))


def test_resolving_to_upstreams_side_drops_the_patch(drift):
    append(drift.upstream / VERSION, "# theirs\n")
    drift.release()
    resolve(workspace_of(drift.rebase("v9.0.0")), VERSION, keep=r"\1")
    assert drift.rebase("--continue", "--write").returncode == 0
    assert drift.states() == ["clean", "clean", "upstream"]


def test_abort_discards_edits_and_a_changed_series_cannot_continue(drift):
    drift.conflict()
    drift.release()
    workspace = workspace_of(drift.rebase("v9.0.0"))
    resolve(workspace)
    append(drift.project.root / "overlay" / HELPER, "# edited\n")
    assert "patch set has changed" in error_of(drift.rebase("--continue"))
    assert drift.rebase("--abort").returncode == 0
    assert not workspace.exists()


def test_a_patch_that_applies_but_is_broken_is_not_written_until_fixed(drift):
    replace(
        drift.upstream / MATH, "def cdiv(a: int, b: int", "def cdiv(a: int, *, b: int"
    )
    drift.release()
    done = drift.rebase("--write", "v9.0.0")
    assert (done.returncode, drift.states()) == (1, ["clean"] * 3)
    (problem,) = drift.rows()["first"]["problems"]
    assert (problem["file"], problem["line"]) == (HELPER, 5)

    replace(workspace_of(done) / HELPER, "cdiv(n, 2)", "cdiv(n, b=2)")
    assert drift.rebase("--continue", "--write").returncode == 0
    assert "b=2" in (drift.project.root / "overlay" / HELPER).read_text()
    assert len(list(drift.project.root.glob("patches/*.patch"))) == 3


def test_a_checkout_between_releases_needs_a_version_to_write(drift):
    append(drift.upstream / "README.md", "more\n")
    commit(drift.upstream)
    assert drift.rebase(drift.upstream).returncode == 0
    assert "with --version" in error_of(drift.rebase("--write", drift.upstream))
    assert drift.rebase("--write", "--version=9.1", drift.upstream).returncode == 0
    assert (drift.project.root / "patches/base-version").read_text() == "9.1\n"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["v7.7.7"], "not a tag of"),
        (["./missing"], "not a vLLM source tree"),
        ([], "either a TARGET or --continue"),
        (["--report", "/no/such/file", BASE_TAG], "Give --report a file"),
        (["--upstream", "/no/such/repo", BASE_TAG], "cannot list vLLM's tags"),
    ],
)
def test_mistakes_get_a_short_error(drift, arguments, expected):
    assert expected in error_of(drift.rebase(*arguments))


def test_a_version_that_the_index_lacks(project, tmp_path):
    done = project.script("rebase", "9.9", check=False, PIP_INDEX_URL=tmp_path.as_uri())
    assert "vLLM 9.9" in error_of(done)


def shared_releases(project, sdist, *versions):
    """Spare the project's own cache the downloads."""
    (project.cache / "releases").mkdir(parents=True)
    for version in versions:
        os.symlink(sdist(version), project.cache / "releases" / version)


@pytest.mark.full
@pytest.mark.skipif(SERIES.base_version() != RELEASE, reason="once is enough")
def test_the_real_patches_are_clean_on_an_old_checkout_with_comments(
    project, whole_repo, tmp_path
):
    """Jedi parses over 600 files here, and most have not changed for long."""
    repo, report = tmp_path / "vllm", tmp_path / "report"
    git(tmp_path, "clone", "--quiet", whole_repo, repo)
    for path in RUNNERS:
        replace(repo / path, "\nimport ", "\n# A comment.\nimport ")
    commit(repo)
    git(repo, "rm", "--quiet", "--ignore-unmatch", "vllm/_version.py")
    commit(repo, "No longer a release", "--allow-empty")
    for file in project.root.rglob("*"):
        os.utime(file, (0, 0))
    project.script("rebase", "--report", report, repo)
    rows = json.loads(report.read_text())["patches"]
    assert [row["name"] for row in rows] == list(SERIES.patch_files())
    assert {row["state"] for row in rows} <= {"clean", "merged"}
    assert not any("analysis failed" in note for row in rows for note in row["notes"])


def test_an_edit_during_a_rebase_is_not_lost(drift, monkeypatch):
    def meanwhile(*arguments):
        append(drift.project.root / "overlay" / HELPER, "# edited\n")
        return try_patches(*arguments)

    drift.release()
    try_patches, series = rebase.try_patches, Series(drift.project.root / "overlay")
    monkeypatch.setattr(rebase, "try_patches", meanwhile)
    monkeypatch.setenv("VLLM_OVERLAY_CACHE", str(drift.project.cache))
    with pytest.raises(OverlayError, match="has changed since this rebase began"):
        rebase.rebase_series(series, "v9.0.0", True, str(drift.upstream))
    assert (series.overlay / HELPER).read_text().endswith("# edited\n")


def resolve_rocm_import(workspace):
    """Before 0.35.0, the imports next to ours are not there."""
    conflict = r"<{7}.*?\n(.*?)\|{7}.*?={7}\n.*?(from \S+dense_rows .*?\n)>{7}.*?\n"
    text = (workspace / ROCM).read_text()
    (workspace / ROCM).write_text(re.sub(conflict, r"\1\2", text, flags=re.DOTALL))
    git(workspace, "add", ROCM)


@real_drift
@pytest.mark.full
def test_real_drift_to_0_34_as_a_release(project, sdist, tmp_path):
    shared_releases(project, sdist, "0.35.0", "0.34.0")
    # That release lacks the attention kernel which the last patch builds on.
    series = project.root / "patches/series"
    series.write_text(series.read_text().partition("0008-")[0])
    options = ("--write", "--report", tmp_path / "report")
    done = project.script("rebase", *options, "0.34.0", check=False)
    rows = json.loads((tmp_path / "report").read_text())["patches"]
    assert [row["name"] for row in rows if row["needs_work"]] == ["rocm-dense-decode"]
    assert not any(row["notes"] for row in rows)

    resolve_rocm_import(workspace_of(done))
    # The one API problem is in a check, which sets what that release does not have.
    (problem,) = (problem for row in rows for problem in row["problems"])
    replace(project.root / problem["file"], "_has_foreign_kv_writer=False,", "")
    project.script("rebase", *options, "--continue")
    report = json.loads((tmp_path / "report").read_text())
    assert (report["version"], report["needs_work"]) == ("0.34.0", False)
    assert len(report["patches"]) == len(series.read_text().split(".patch\n")) - 1
    status = json.loads(project.cli("status", "--json", path=[sdist("0.34.0")]).stdout)
    assert status["vllm_version"] == "0.34.0"
    # A source distribution has no MSA.
    others = [row["name"] for row in status["patches"] if row["state"] != "applied"]
    assert others == ["msa-planner"]


@real_drift
@pytest.mark.full
def test_real_drift_to_0_33_as_a_checkout(project, sdist, whole_repo, tmp_path):
    # For speed, only the patches up to the one that conflicts.
    series = project.root / "patches/series"
    series.write_text(series.read_text().partition("0003-")[0])
    repo = tmp_path / "vllm"
    shutil.copytree(sdist("0.33.0") / "vllm", repo / "vllm")
    git(make_repo(repo), "tag", "v0.33.0")
    options = ("--write", "--report", tmp_path / "report")
    done = project.script("rebase", *options, "--base", whole_repo, repo, check=False)
    hooks, moe = json.loads((tmp_path / "report").read_text())["patches"][:2]
    assert (done.returncode, hooks["state"], moe["state"]) == (
        1,
        "clean",
        "conflicting",
    )
    assert [(each["file"], each["hunks"]) for each in moe["conflicts"]] == [
        (FP8, [1, 2])
    ]
    assert moe["problems"] == []

    # 0.33.0 builds the kernel in place, where 0.35.0 calls a helper.
    workspace = workspace_of(done)
    git(workspace, "checkout", "--ours", FP8)
    module = "vllm.model_executor.layers.fused_moe.dispatch.plan"
    hook = f"    from {module} import with_dispatch_plan\n\n"
    hook += "    return with_dispatch_plan(kernel)\n"
    replace(workspace / FP8, "    return kernel\n", hook)
    git(workspace, "add", FP8)
    project.script("rebase", *options, "--continue")
    project.script("apply", repo)
    assert hook in (repo / FP8).read_text()


@pytest.mark.parametrize("with_git", [True, False])
def test_a_target_that_has_the_patches_applied_is_refused(project, tree, with_git):
    """They would all look like upstream's, and --write would drop them."""
    if with_git:
        make_repo(tree)
    project.script("apply", "--only", "overlay-hooks", tree)
    before = project.files()
    done = project.script("rebase", "--write", "--version=9.0.0", tree, check=False)
    assert "has the overlay's patches applied" in error_of(done)
    assert project.files() == before
