# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay import`, onto the installed vLLM with the overlay's patches."""

import shutil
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
