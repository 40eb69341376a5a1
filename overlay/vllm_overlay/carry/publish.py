# SPDX-License-Identifier: Apache-2.0
"""`publish`: open a pull request or an issue for what `follow` found.

The finding comes from a job that ran a new vLLM's code, so it is only ever data here.
"""

import json
import re
import shutil
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from vllm_overlay.carry.repository.git import Git, Header
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import write_atomically
from vllm_overlay.core.text import encode, read_text

MAIN = "main"
_TAG = re.compile(rf"v[0-9][0-9a-z.]{{0,30}}|{MAIN}")
_DRIFT = "The patches have drifted from vLLM's main branch"
# GitHub refuses a body of more than 65,536 characters.
_BODY_LIMIT = 65_000
# A push can run these before anyone has reviewed it.
_FORBIDDEN = re.compile(r"\.|scripts/")


@dataclass(frozen=True)
class Finding:
    # A release's, or `MAIN`. Empty if there is no new release.
    tag: str = ""
    passed: bool = False
    body: str = ""
    # What the rebase changed in the repository.
    diff: str = ""

    def save(self, file: Path) -> None:
        write_atomically(file, json.dumps(asdict(self)).encode())

    @classmethod
    def load(cls, file: Path) -> "Finding":
        try:
            finding = cls(**json.loads(read_text(file)))
            types = [type(value) for value in asdict(finding).values()]
            if types == [str, bool, str, str] and _TAG.fullmatch(finding.tag or "v0"):
                return finding
        except (ValueError, TypeError):
            pass
        raise OverlayError(
            f"{file} is not what `follow --save` writes. Run that again."
        )


def publish(file: Path) -> None:
    finding = Finding.load(file)
    if not finding.tag:
        print("There is no new release.")
        return
    require_gh()
    publish_finding(repository_of(Path.cwd()), finding)


def repository_of(directory: Path) -> Git:
    return Git(Path(Git(directory).text("rev-parse", "--show-toplevel")))


def require_gh() -> None:
    if shutil.which("gh") is None:
        raise OverlayError("publishing needs the GitHub CLI, gh. Install it.")


def publish_finding(project: Git, finding: Finding) -> None:
    body = finding.body[:_BODY_LIMIT].replace("\0", "")
    if finding.tag == MAIN:
        return _publish_drift(project, finding.passed, body)
    if is_published(project, "pr", finding.tag):
        return
    title = _title(finding.tag)
    text = ("--title", title, "--body", body)
    if finding.passed:
        commit = project.commit_tree(_tree(project, finding), "HEAD", Header(title))
        branch = f"rebase/vllm-{finding.tag}"
        # Never forced: someone may have pushed a branch of this name.
        if not project.text("ls-remote", "origin", f"refs/heads/{branch}"):
            project.run("push", "--quiet", "origin", f"{commit}:refs/heads/{branch}")
        print(_gh(project, "pr", "create", *text, "--head", branch))
    elif not is_published(project, "issue", finding.tag):
        print(_gh(project, "issue", "create", *text))


def _publish_drift(project: Git, passed: bool, body: str) -> None:
    """One issue is open while a patch needs work, and has the latest report."""
    search = ("--state", "open", "--search", f'"{_DRIFT}" in:title')
    found = json.loads(_gh(project, "issue", "list", *search, "--json", "title,number"))
    numbers = [str(each["number"]) for each in found if each["title"] == _DRIFT]
    if not (passed or numbers):
        print(_gh(project, "issue", "create", "--title", _DRIFT, "--body", body))
    for number in numbers:
        verb, option = ("close", "--comment") if passed else ("edit", "--body")
        print(_gh(project, "issue", verb, number, option, body))


def is_published(project: Git, kind: str, tag: str) -> bool:
    title = _title(tag)
    search = ("--state", "all", "--search", f'"{title}" in:title', "--json", "title")
    found = {"title": title} in json.loads(_gh(project, kind, "list", *search))
    if found:
        noun = "a pull request" if kind == "pr" else "an issue"
        print(f'There is already {noun} "{title}".')
    return found


def _title(tag: str) -> str:
    return f"Rebase onto vLLM {tag}"


def _tree(project: Git, finding: Finding) -> str:
    """HEAD with the diff, made without touching any file."""
    with tempfile.TemporaryDirectory(prefix="vllm-overlay-") as scratch:
        index = f"{scratch}/index"
        project.run("read-tree", "HEAD", GIT_INDEX_FILE=index)
        apply = ("apply", "--cached", "--whitespace=nowarn")
        project.run(*apply, stdin=encode(finding.diff), GIT_INDEX_FILE=index)
        tree = project.text("write-tree", GIT_INDEX_FILE=index)
    for path in filter(_FORBIDDEN.match, project.changed("HEAD", tree)):
        raise OverlayError(
            f"the result changes {path}, which no rebase does. Nothing was published. "
            "Find out what wrote it."
        )
    return tree


def _gh(project: Git, *arguments: str) -> str:
    done = subprocess.run(
        ["gh", *arguments], cwd=project.root, capture_output=True, text=True
    )
    if done.returncode:
        raise OverlayError(
            f"`gh {' '.join(arguments[:2])}` failed: {done.stderr.strip()} Check that "
            "GH_TOKEN may write pull requests and issues."
        )
    return done.stdout.strip()
