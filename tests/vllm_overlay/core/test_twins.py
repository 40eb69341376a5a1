# SPDX-License-Identifier: Apache-2.0
"""A patch that fits both ways goes by evidence, or is refused. Each command agrees."""

import re
from pathlib import Path

import pytest

from tests.repos import append, git, make_repo
from tests.sandbox import error_of

FILE = "vllm/twins.py"
CLASS = '''class {}:
    bits = 8

    def pad(self):
        """Round up."""
        self.seen = True
        step = {}
        self.step = step
        self.rows = 2 * step
        return step


'''


def source(own, twin, moved=False):
    return "\n" * 5 * moved + CLASS.format("Own", own) + CLASS.format("Twin", twin)


class Case:
    """The patch changes `Own` from 1 to 2."""

    def __init__(self, sandbox, twin, signs):
        self.sandbox, self.set = sandbox, sandbox.root / "mine"
        repo = sandbox.root / "repo"
        append(repo / FILE, source(1, twin))
        make_repo(repo)
        (repo / FILE).write_text(source(2, twin))
        text = f"{git(repo, 'diff')}\n"
        for sign, pattern in {
            "index": r"(?m)^index .*\n",
            "heading": r"(?<=@@) class Own:",
        }.items():
            text = text if sign in signs else re.sub(pattern, "", text)
        if "lines" not in signs:
            text = text.replace("-4,7 +4,7", "-11,7 +11,7")
        self.file = self.set / "fix.patch"
        append(self.file, text)

    def install(self, text):
        (self.sandbox.site / FILE).write_text(text)

    def served(self):
        tree = self.sandbox.cli("build", PATCHES=self.set).stdout.strip()
        state = self.sandbox.status(PATCHES=self.set)["patches"][-1]["state"]
        return state, Path(tree, FILE).read_text()

    def imported(self):
        into = self.sandbox.root / "imported"
        return self.sandbox.cli("import", self.file, "--into", into, check=False)

    def applied(self):
        command = "apply", "--only", "fix", self.sandbox.site
        return self.sandbox.cli(*command, PATCHES=self.set, check=False)


@pytest.mark.parametrize("sign", ["index", "heading", "lines"])
def test_one_that_vllm_has_taken_leaves_the_twin_alone(sandbox, sign):
    case = Case(sandbox, 1, [sign])
    case.install(source(2, 1))
    assert case.served() == ("upstream", source(2, 1))
    assert "Nothing to do" in case.imported().stdout
    assert case.applied().stdout.endswith("fix: already applied\n")


@pytest.mark.parametrize("sign", ["index", "heading", "lines"])
def test_one_that_only_the_twin_has_is_applied(sandbox, sign):
    case = Case(sandbox, 2, [sign])
    case.install(source(1, 2))
    assert case.served() == ("applied", source(2, 2))


def test_without_evidence_both_places_are_named(sandbox):
    case = Case(sandbox, 1, ["index", "lines"])
    case.install(source(2, 1, moved=True))
    refusal = sandbox.refusal(PATCHES=case.set)
    for message in (refusal, error_of(case.imported()), error_of(case.applied())):
        assert re.search(f"{FILE} fits at line 21, but .* at line 9", message)


def test_one_that_was_taken_into_other_context_is_refused(sandbox):
    case = Case(sandbox, 1, ["heading", "lines"])
    case.install(source(2, 1).replace("seen", "checked", 1))
    for message in (sandbox.refusal(PATCHES=case.set), error_of(case.imported())):
        assert "fits at line 16, but the file already has its result at" in message


def test_a_merge_does_not_go_to_the_twin_either(sandbox):
    case = Case(sandbox, 1, ["heading", "lines"])
    case.install(source(2, 1).replace("Round up", "Pad"))
    assert "already has its result at line 7" in error_of(case.imported())
