# SPDX-License-Identifier: Apache-2.0
"""The served tree is what `git apply` gives, or start-up stops and names the cause."""

import os
from pathlib import Path

import pytest

from tests.repos import append, git, make_repo
from tests.sandbox import run
from vllm_overlay.core.series import MAX_SHIPPED_BYTES

FILE = "vllm/sample.py"
BLOCK = "# {}\na = 0\nb = 0\nc = 0\n{}\nd = 0\ne = 0\nf = 0\n"


def twins(first):
    blocks = BLOCK.format("first", first) + BLOCK.format("second", "new = 1")
    return f"\n{blocks}"


@pytest.fixture
def add_patch(sandbox, tmp_path):
    """Install FILE, and end the series with git's diff from there to `after`."""

    def add(before, after, mode=0o644, prefix=""):
        repo = tmp_path / "repo"
        for root in (repo, sandbox.site):
            append(root / FILE, before)
            (root / FILE).chmod(mode)
        make_repo(repo)
        (repo / FILE).write_text(after)
        append(sandbox.patches / "0099-sample.patch", f"{prefix}{git(repo, 'diff')}\n")
        append(sandbox.patches / "series", "0099-sample.patch\n")

    return add


def served(sandbox):
    sandbox.cli("build")
    return Path(sandbox.status()["tree"], FILE)


def test_a_patch_that_fits_both_ways_is_applied(sandbox, add_patch):
    add_patch(twins("old = 1"), twins("new = 1"))
    patch = sandbox.patches / "0099-sample.patch"
    run("git", "apply", "--check", "--reverse", patch, cwd=sandbox.site)
    assert served(sandbox).read_text() == twins("new = 1")

    run("git", "apply", patch, cwd=sandbox.site)
    assert sandbox.status()["patches"][-1]["state"] == "upstream"


@pytest.mark.parametrize("mode", [0o644, 0o755])
def test_an_edited_script_stays_executable(sandbox, add_patch, mode):
    add_patch("a = 1\n", "a = 2\n", mode)
    assert os.access(served(sandbox), os.X_OK) == (mode == 0o755)


def test_changes_without_gits_header_are_not_taken_for_the_message(sandbox, add_patch):
    plain = "--- a/vllm/other.py\n+++ b/vllm/other.py\n@@ -1 +1 @@\n-a\n+b\n"
    add_patch("a = 1\n", "a = 2\n", prefix=plain)
    assert "vllm/other.py does not exist" in sandbox.refusal()
    append(sandbox.site / "vllm/other.py", "a\n")
    assert served(sandbox).with_name("other.py").read_text() == "b\n"


def test_a_huge_shipped_file_is_refused_unread(sandbox):
    os.truncate(sandbox.overlay / "vllm/overlay_envs.py", MAX_SHIPPED_BYTES * 64)
    assert "over the limit of 1 GiB" in sandbox.refusal()
