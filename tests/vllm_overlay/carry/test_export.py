# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay export`: from a checkout's commits back to the patch set."""

import json
import re

import pytest

from tests.repos import MATH, append, commit, git, make_repo
from tests.sandbox import PATCHES, error_of, replace, snapshot

PLAN = "vllm/model_executor/layers/fused_moe/dispatch/plan.py"
KERNEL = "vllm/model_executor/layers/fused_moe/modular_kernel.py"
UP_TO_MOE = ("--only", "moe-dispatch")


@pytest.fixture
def applied(project, repo):
    project.script("apply", repo)
    return repo


@pytest.fixture
def moe_on_top(project, repo):
    project.script("apply", *UP_TO_MOE, repo)
    return repo


def amend(repo):
    git(repo, "add", "--all")
    git(repo, "commit", "--quiet", "--amend", "--no-edit")


def export(project, repo, *options):
    """Return the paths that changed in the project."""
    before = project.files()
    project.cli("export", *options, repo)
    after = project.files()
    return {path for path in before | after if before.get(path) != after.get(path)}


def refusal(project, repo):
    before = project.files()
    message = error_of(project.cli("export", repo, check=False))
    assert project.files() == before
    return message


def assert_round_trips(project, repo, *options):
    assert export(project, repo) == set()
    edited = snapshot(repo / "vllm")
    git(repo, "reset", "--hard", git(repo, "rev-list", "--max-parents=0", "HEAD"))
    project.script("apply", *options, repo)
    assert snapshot(repo / "vllm") == edited
    assert export(project, repo) == set()


def test_no_edits_change_nothing_even_where_hunks_have_moved(project, repo):
    replace(repo / KERNEL, "import", "# moved\n" * 9 + "import")
    commit(repo)
    project.script("apply", repo)
    assert export(project, repo) == set()


def test_amendments_reach_the_patch_and_the_modules(project, moe_on_top):
    for setting in ("diff.noprefix", "format.signOff", "format.numbered"):
        git(moe_on_top, "config", setting, "true")
    append(moe_on_top / PLAN, "# edited\n")
    replace(moe_on_top / KERNEL, "a faster kernel", "a better kernel")
    append(moe_on_top / "vllm/new/data.bin", "\0")
    gone = PATCHES[1].ships[0]
    (moe_on_top / gone).unlink()
    amend(moe_on_top)
    assert export(project, moe_on_top) == {
        "patches/0002-moe-dispatch.patch",
        *(f"overlay/{path}" for path in (PLAN, "vllm/new/data.bin", gone)),
    }
    text = (project.root / "patches/0002-moe-dispatch.patch").read_text()
    assert text.splitlines()[:4] == PATCHES[1].text.splitlines()[:4]
    assert_round_trips(project, moe_on_top, *UP_TO_MOE)


def test_a_commit_reworded_without_its_trailer_is_still_its_patch(project, moe_on_top):
    message = "[Kernel] Résumé of a new subject\n\nRequires: overlay-hooks"
    git(moe_on_top, "commit", "--quiet", "--amend", "--message", message)
    assert export(project, moe_on_top) == {"patches/0002-moe-dispatch.patch"}
    assert_round_trips(project, moe_on_top, *UP_TO_MOE)
    assert git(moe_on_top, "log", "-1", "--format=%s") == message.partition("\n")[0]


def test_new_commits_become_patches_that_serve(project, applied):
    append(applied / MATH, "# new\n")
    commit(applied, "Speed up: the math!")
    append(applied / "vllm/tuned.json", "{}")
    commit(applied, "Add a config\n\nOverlay-Patch: tuned")
    append(applied / "README.md", "Not a patch.\n")
    commit(applied)
    count = len(PATCHES)
    assert export(project, applied) == {
        "patches/series",
        f"patches/{count + 1:04}-speed-up-the-math.patch",
        f"patches/{count + 2:04}-tuned.patch",
        "overlay/vllm/tuned.json",
    }
    assert (project.root / "patches/series").read_text().startswith("# ")
    status = json.loads(project.cli("status", "--json").stdout)
    assert [row["state"] for row in status["patches"]] == ["applied"] * (count + 2)
    assert_round_trips(project, applied)


def test_a_patch_that_the_checkout_lacks_is_kept_unless_pruned(project, repo):
    project.script("apply", "--only", "overlay-hooks", repo)
    assert export(project, repo) == set()
    refused = project.cli("export", "--prune", repo, check=False)
    assert "pass --force" in error_of(refused)
    assert f"overlay/{PLAN}" in export(project, repo, "--prune", "--force")
    assert len(json.loads(project.cli("status", "--json").stdout)["patches"]) == 1


def test_edits_made_in_the_project_meanwhile_are_not_overwritten(project, applied):
    append(project.root / "overlay" / PLAN, "# edited here\n")
    assert "pass --force" in refusal(project, applied)
    assert export(project, applied, "--force") == {f"overlay/{PLAN}"}


@pytest.mark.parametrize("change", ["edit", "message", "removal", "order", "no record"])
def test_newer_work_in_the_patches_is_not_overwritten(project, repo, change):
    project.script("apply", repo)
    (patch,) = project.root.glob("patches/*-topk-mapper-bounds.patch")
    series = project.root / "patches/series"
    if change == "no record":  # As in a clone, or after an older release's apply.
        (repo / ".git/vllm-overlay.json").unlink()
    if change == "message":
        replace(patch, "Drop this patch", "Remove this patch")
    elif change in ("removal", "order"):
        lines = [x for x in series.read_text().splitlines() if x != patch.name]
        lines = [patch.name, *lines] if change == "order" else lines[:3]
        series.write_text("\n".join(lines))
    else:
        patch.write_text(re.sub(r"(?m)^(\+ .*)", r"\1  # newer", patch.read_text()))
    assert "export would undo that" in refusal(project, repo)
    assert export(project, repo, "--force")


@pytest.mark.parametrize("path", [KERNEL, PLAN])
def test_a_change_that_was_reverted_here_is_not_brought_back(project, moe_on_top, path):
    make_repo(project.root)
    (moe_on_top / ".git/vllm-overlay.json").unlink()
    for line in ("# one\n", "# two\n"):
        append(moe_on_top / path, line)
        amend(moe_on_top)
        assert export(project, moe_on_top)
    git(project.root, "checkout", ".")
    assert "export would undo that" in refusal(project, moe_on_top)


@pytest.mark.parametrize(
    ("path", "message", "expected"),
    [
        (MATH, None, "uncommitted work"),
        (MATH, "fixup! Dispatch", "--autosquash"),
        (MATH, "New\n\nRequires: nothing", "requires nothing"),
        (MATH, "New\n\nOverlay-Patch: ../up", "another patch name"),
        (MATH, "New\n\nAbove\n---\nbelow", "start of a diff"),
        ("README.md", "New", "'README.md' is outside the vllm package"),
    ],
)
def test_what_cannot_be_a_patch_is_refused(project, applied, path, message, expected):
    append(applied / path, "# new\n")
    append(applied / PLAN, "# new\n")
    if message:
        commit(applied, message)
    assert expected in refusal(project, applied)


def test_a_checkout_without_the_patches_is_refused(project, repo):
    assert "Run scripts/apply.sh first" in refusal(project, repo)


@pytest.mark.parametrize("from_checkout", [False, True])
def test_plain_git_am_takes_the_mailbox(project, applied, tmp_path, from_checkout):
    if from_checkout:
        append(applied / "vllm/data.bin", "\0\r\n")
        amend(applied)
    before, mailbox = project.files(), tmp_path / "mail/box"
    project.cli("export", "--mailbox", mailbox, *[applied] * from_checkout)
    assert project.files() == before

    expected = git(applied, "log", "--format=%T %an %ad %s")
    git(applied, "reset", "--hard", f"HEAD~{len(PATCHES)}")
    git(applied, "am", *sorted(mailbox.iterdir()))
    assert git(applied, "log", "--format=%T %an %ad %s") == expected
    assert "Ships:" not in git(applied, "log")


def test_the_mailbox_never_replaces_the_series(project):
    done = project.cli("export", "--mailbox", project.root / "patches", check=False)
    assert "a directory of its own" in error_of(done)
