# SPDX-License-Identifier: Apache-2.0
"""A small patch set on real vLLM files, and an upstream that moves under it."""

import json
import re
import shutil
from pathlib import Path

from tests.repos import MATH, VERSION, append, commit, git
from tests.sandbox import SERIES, replace

BASE_TAG = f"v{SERIES.release()}"
HELPER = "vllm/helper.py"
HOOK = "    from vllm.helper import half  # hook\n"
HOOKED = "def next_power_of_2(n: int) -> int:\n"


class Drift:
    """`second` requires `first`. `third` stands alone."""

    def __init__(self, project, upstream):
        self.project, self.upstream = project, upstream
        git(upstream, "tag", BASE_TAG)
        git(upstream, "checkout", "--quiet", "--detach")
        use = "def half(n):\n    return cdiv(n, 2)\n"
        append(upstream / HELPER, f"from vllm.utils.math_utils import cdiv\n\n\n{use}")
        replace(upstream / MATH, HOOKED, HOOKED + HOOK)
        append(upstream / MATH, "# first\n")
        self.first = commit(upstream, "First\n\nOverlay-Patch: first")
        append(upstream / "vllm/envs.py", "# second\n")
        commit(upstream, "Second\n\nRequires: first\nOverlay-Patch: second")
        append(upstream / VERSION, "# third\n")
        commit(upstream, "Third\n\nOverlay-Patch: third")
        project.cli("export", "--prune", "--force", upstream)
        git(upstream, "checkout", "--quiet", "main")
        self.report = project.root.parent / "report.json"

    def release(self, tag="v9.0.0"):
        commit(self.upstream, tag, "--allow-empty")
        git(self.upstream, "tag", tag)

    def conflict(self):
        replace(self.upstream / MATH, HOOKED, HOOKED + "    pass  # theirs\n")

    def rebase(self, *arguments):
        options = ("--report", self.report, "--upstream", self.upstream)
        self.report.unlink(missing_ok=True)
        return self.project.script("rebase", *options, *arguments, check=False)

    def rows(self):
        rows = json.loads(self.report.read_text())["patches"]
        return {row["name"]: row for row in rows}

    def states(self):
        return [row["state"] for row in self.rows().values()]

    def applied(self):
        """A copy of upstream with the project's patches on it."""
        copy = self.upstream.with_name("applied")
        shutil.copytree(self.upstream, copy)
        self.project.script("apply", copy)
        return copy


def workspace_of(done):
    return Path(re.search(r"^  (/.*)$", done.stdout, re.MULTILINE)[1])
