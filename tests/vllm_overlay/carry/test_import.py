# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay import`, onto the installed vLLM with the overlay's patches."""

import difflib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.repos import append, commit, git, make_repo
from tests.sandbox import RELEASE, error_of, replace, snapshot

FILE = "vllm/sample.py"
TEXT = "".join(f"line_{n} = {n}\n" for n in range(20))


class Setup:
    """Upstream has pull request 7, which has two commits, and has moved on since."""

    def __init__(self, sandbox):
        self.sandbox, self.into = sandbox, sandbox.root / "my patches"
        self.installed, self.upstream = sandbox.site / FILE, sandbox.root / "upstream"
        append(self.installed, TEXT)
        repo = make_repo(shutil.copytree(sandbox.site, self.upstream))
        git(repo, "checkout", "--quiet", "-b", "fix")
        replace(repo / FILE, "= 10", "= 11")
        append(repo / "tests/test_sample.py", "pass\n")
        append(repo / "vllm/extra/__init__.py", "")
        commit(repo, "Raise `it` $(now)\n\nRequires: CUDA 13")
        replace(repo / FILE, "= 11", "= 99")
        append(repo / "docs/picture.png", "\0")
        self.propose()
        git(repo, "checkout", "--quiet", "main")
        replace(repo / FILE, "line_0", "later")
        commit(repo)
        git(repo, "checkout", "--quiet", "fix")

    def propose(self):
        head = commit(self.upstream, "More")
        git(self.upstream, "update-ref", "refs/pull/7/head", head)

    def source(self, kind):
        if kind in ("7", "#7", "https://example.invalid/a/b/pull/7/files", "main..fix"):
            return kind
        file = self.sandbox.root / f"fix.{kind}"
        command = {
            "patch": ("format-patch", "--stdout", "main"),
            "diff": ("diff", "main..."),
        }
        file.write_text(f"{git(self.upstream, *command[kind])}\n")
        return file

    def run(self, source, *options, check=True):
        git(self.upstream, "checkout", "--quiet", "main")
        where = ("--upstream", self.upstream, "--checkout", self.upstream)
        arguments = ("import", source, "--into", self.into, *where, *options)
        return self.sandbox.cli(*arguments, check=check, PATCHES=self.into)

    def refusal(self, source, *options):
        before = self.into.exists(), snapshot(self.into)
        message = error_of(self.run(source, *options, check=False))
        assert (self.into.exists(), snapshot(self.into)) == before
        return message

    def served(self):
        return Path(self.sandbox.cli("build", PATCHES=self.into).stdout.strip())

    def last(self, **settings):
        return self.sandbox.status(PATCHES=self.into, **settings)["patches"][-1]


@pytest.fixture
def setup(sandbox):
    return Setup(sandbox)


@pytest.mark.parametrize(
    ("kind", "name", "origin"),
    [
        ("7", "pr-7", "upstream/pull/7, commits "),
        ("https://example.invalid/a/b/pull/7/files", "pr-7", "upstream/pull/7"),
        ("main..fix", "raise-it-now", "commits "),
        ("patch", "fix", "the file fix.patch"),
        ("diff", "fix", "the file fix.diff"),
    ],
)
def test_it_merges_onto_an_install_whose_context_differs(setup, kind, name, origin):
    replace(setup.installed, "line_8 = 8\n", "added = 0\nline_8 = -8\n")
    source = setup.source(kind)
    done = setup.run(source)
    for path in ("tests/test_sample.py", "docs/picture.png"):
        assert f"Left out {path}" in done.stdout
    assert set(snapshot(setup.into)) == {f"0001-{name}.patch", "base-version"}
    text = (setup.into / f"0001-{name}.patch").read_text()
    assert origin in text.partition("\nImported-From: ")[2].partition("\n")[0]
    assert (setup.into / "base-version").read_text() == f"{RELEASE}\n"
    expected = setup.installed.read_text().replace("= 10", "= 99")
    assert (setup.served() / FILE).read_text() == expected
    assert (setup.served() / "vllm/extra/__init__.py").exists()
    assert f"already has a patch named {name}" in setup.refusal(source)

    setup.installed.write_text(expected)
    append(setup.sandbox.site / "vllm/extra/__init__.py", "")
    assert setup.last()["state"] == "upstream"


@pytest.mark.parametrize("kind", ["7", "diff"])
@pytest.mark.parametrize("line", ["line_10 = 10", "line_9 = 9"])
def test_a_conflict_writes_nothing_and_says_what_to_do(setup, kind, line):
    replace(setup.installed, line, "other = 0")
    message = setup.refusal(setup.source(kind))
    assert f"conflicts with vLLM {RELEASE} and the patches in {FILE}" in message
    assert "import HEAD^..HEAD" in message


@pytest.mark.parametrize("kind", ["7", "patch"])
def test_a_change_that_is_there_already_writes_nothing(setup, kind):
    replace(setup.installed, "= 10", "= 99")
    append(setup.sandbox.site / "vllm/extra/__init__.py", "")
    assert "Nothing to do" in setup.run(setup.source(kind)).stdout
    assert not setup.into.exists()


def test_a_diff_is_not_guessed_into_one_of_two_like_blocks(setup):
    setup.installed.write_text(TEXT.replace("line_7", "other") * 2)
    assert "conflicts" in setup.refusal(setup.source("diff"))


@pytest.mark.parametrize("kind", ["7", "patch"])
def test_compiled_code_is_refused(setup, kind):
    append(setup.upstream / "csrc/ops.cu", "int x;\n")
    setup.propose()
    assert "'csrc/ops.cu'" in (message := setup.refusal(setup.source(kind)))
    assert "needs a rebuild" in message


@pytest.mark.parametrize("kind", ["7", "patch"])
def test_a_file_that_is_edited_and_then_moved(setup, kind):
    git(setup.upstream, "mv", FILE, "vllm/moved.py")
    (setup.upstream / "vllm/moved.py").chmod(0o755)
    setup.propose()
    setup.run(setup.source(kind))
    moved = setup.served() / "vllm/moved.py"
    assert moved.read_text() == TEXT.replace("= 10", "= 99")
    assert moved.stat().st_mode & 0o100
    assert not (setup.served() / FILE).exists()


def test_a_pull_request_that_a_merge_commit_took(setup):
    git(setup.upstream, "checkout", "--quiet", "main")
    git(setup.upstream, "merge", "--quiet", "--no-edit", "fix")
    setup.run("7")
    assert (setup.served() / FILE).read_text() == TEXT.replace("= 10", "= 99")


def test_a_patch_that_builds_on_another_requires_it(setup):
    setup.run("7")
    git(setup.upstream, "checkout", "--quiet", "fix")
    replace(setup.upstream / FILE, "= 12", "= -12")
    commit(setup.upstream)
    setup.run("fix^..fix", "--name", "next")
    assert setup.last(DISABLE="pr-7") == {
        "name": "next",
        "state": "disabled",
        "reason": "requires pr-7, which is disabled",
    }


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["8"], "Check the number"),
        (["gone.patch"], "no such file"),
        (["../gone.patch"], "no such file"),
        (["main..nothing"], "--checkout"),
        (["main..main"], "no commits"),
        (["site/vllm/sample.py"], "not a unified diff"),
        (["7", "--name", "../up"], "cannot be a patch's name"),
        (["7", "--name", "moe-dispatch"], "already has a patch named moe-dispatch"),
    ],
)
def test_bad_input_is_refused(setup, arguments, expected):
    assert expected in setup.refusal(*arguments)


def change(setup, name, number, message=""):
    """A file that changes one line."""
    file, line = setup.sandbox.root / f"{name}.patch", f"line_{number} = {number}\n"
    after = TEXT.replace(line, f"{name} = 0\n").splitlines(True)
    diff = difflib.unified_diff(TEXT.splitlines(True), after, FILE, FILE, n=1)
    file.write_text(message + "".join(diff))
    return file


def test_a_patch_that_is_commented_out_is_not_overwritten(setup):
    setup.run(change(setup, "fix", 3))
    append(setup.into / "series", "# 0001-fix.patch\n")
    assert "commented out" in setup.refusal(change(setup, "fix", 9))
    before = (setup.into / "0001-fix.patch").read_bytes()
    setup.run(change(setup, "fix", 9), "--name", "other")
    assert (setup.into / "0001-fix.patch").read_bytes() == before
    assert setup.last()["name"] == "other"


def test_imports_at_the_same_time_all_arrive(setup):
    files = [change(setup, f"fix{n}", 2 + 5 * n) for n in range(3)]
    files.insert(1, setup.sandbox.root / "missing.patch")

    def run(file):
        return setup.sandbox.cli("import", file, "--into", setup.into, check=False)

    with ThreadPoolExecutor(len(files)) as pool:
        assert [done.returncode for done in pool.map(run, files)] == [0, 1, 0, 0]
    text = (setup.served() / FILE).read_text()
    assert all(f"fix{n} = 0" in text for n in range(3))


def test_a_requires_line_is_kept_or_refused(setup):
    second = change(setup, "second", 9, "Requires: first, moe-dispatch\n\n")
    assert "it requires first, which is not a patch" in setup.refusal(second)
    setup.run(change(setup, "first", 3))
    setup.run(second)
    for name in ("first", "moe-dispatch"):
        assert setup.last(DISABLE=name)["state"] == "disabled"


def test_a_commits_requires_line_is_kept(setup):
    commit(setup.upstream, "Last\n\nRequires: msa-planner", "--allow-empty")
    assert "Left out the line `Requires: CUDA 13`" in setup.run("main..fix").stdout
    assert setup.last(DISABLE="msa-planner")["state"] == "disabled"


@pytest.mark.parametrize("name", ["a\rb", "a\u2028b", "caf\udce9"])
def test_a_name_that_is_not_one_line_of_text_is_refused(setup, name):
    file = change(setup, "fix", 3)
    assert "cannot be a patch's name" in setup.refusal(file, "--name", name)
    file = file.rename(file.with_stem(name))
    assert "Give another --name" in setup.refusal(file)
    setup.run(file, "--name", "fix")
    assert setup.last()["state"] == "applied"


@pytest.mark.parametrize("path", ["vllm/v1", f"{FILE}/new.py"])
def test_a_file_cannot_take_a_directorys_place_or_the_reverse(setup, path):
    file = setup.sandbox.root / "fix.patch"
    file.write_text(f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+a\n")
    assert f" {path}, " in setup.refusal(file)
    append(setup.into / file.name, file.read_text())
    assert f" {path}, " in setup.sandbox.refusal(PATCHES=setup.into)


def test_a_file_in_latin_1_can_be_added(setup):
    file, name = setup.sandbox.root / "fix.patch", '"b/vllm/caf\\351.py"'
    file.write_text(f"--- /dev/null\n+++ {name}\n@@ -0,0 +1 @@\n+a\n")
    setup.run(file)
    assert (setup.served() / "vllm/caf\udce9.py").read_text() == "a\n"


def test_a_diff_from_inside_the_package(setup):
    file = change(setup, "fix", 3)
    file.write_text(file.read_text().replace(" vllm/", " a/"))
    setup.run(file)
    assert "fix = 0" in (setup.served() / FILE).read_text()
