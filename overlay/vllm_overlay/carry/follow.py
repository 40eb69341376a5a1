# SPDX-License-Identifier: Apache-2.0
"""`follow`: rebase onto vLLM's newest release, test, and tell the project.

All work happens in a temporary clone. A release that passes becomes a pull request,
and one that needs work becomes an issue. Later runs repeat neither.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from packaging.version import Version

from vllm_overlay.carry.patch_set import writing
from vllm_overlay.carry.rebase import rebase_series
from vllm_overlay.carry.rebasing import sources
from vllm_overlay.carry.rebasing.state import RebaseState
from vllm_overlay.carry.repository.git import Git, Header
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.series import Series

# The tests need no token, and must find the clone's own overlay.
_WITHHELD = ("GH_TOKEN", "GITHUB_TOKEN", "PYTHONPATH")
_LOG_LINES = 60
# GitHub refuses a body of more than 65,536 characters.
_BODY_LIMIT = 50_000


def follow(upstream: str, publish: bool) -> int:
    series = Series.default()
    writing.require_writable(series)
    project = Git(series.overlay.parent)
    if publish and shutil.which("gh") is None:
        raise OverlayError("--publish needs the GitHub CLI, gh. Install it.")
    tag = newest_tag(sources.remote_tags(upstream), series.base_version())
    if tag is None:
        print(f"No release is newer than {series.base_version()}.")
        return 0
    title = f"Rebase onto vLLM {tag}"
    if publish and _exists(project, "pr", title):
        print(f'There is already a pull request "{title}".')
        return 0

    with tempfile.TemporaryDirectory(prefix="vllm-overlay-") as scratch:
        clone = Git(Path(scratch).resolve())
        project.run("clone", "--quiet", ".", clone.root)
        passed, body, tree = _attempt(clone, tag, upstream)
        if not publish:
            print(f"--publish would open {'a pull request' if passed else 'an issue'}.")
        elif passed:
            commit = clone.commit_tree(tree, "HEAD", Header(title))
            branch = f"rebase/vllm-{tag}"
            clone.run("update-ref", f"refs/heads/{branch}", commit)
            project.run("fetch", "--quiet", clone.root, f"refs/heads/{branch}")
            # Never forced: someone may have pushed a branch of this name.
            if not project.text("ls-remote", "origin", f"refs/heads/{branch}"):
                project.run(
                    "push", "--quiet", "origin", f"{commit}:refs/heads/{branch}"
                )
            _create(project, "pr", title, body, "--head", branch)
        elif _exists(project, "issue", title):
            print(f'There is already an issue "{title}".')
        else:
            _create(project, "issue", title, body)
    return not (passed or publish)


def newest_tag(tags: list[str], base: str) -> str | None:
    """The newest final release after the base. Release candidates do not count."""
    releases = {
        version: tag
        for tag in tags
        if tag.startswith("v") and (version := sources.parse_version(tag))
        if not version.is_prerelease and version > Version(base)
    }
    return releases[max(releases)] if releases else None


def _attempt(clone: Git, tag: str, upstream: str) -> tuple[bool, str, str]:
    """Return whether all is well, the text to publish, and the rebased tree."""
    series = Series(clone.root / "overlay")
    try:
        report = rebase_series(series, tag, write=True, upstream=upstream)
    finally:
        RebaseState(series).remove()
    summary = str(report)[:_BODY_LIMIT]
    if report.needs_work:
        return (
            False,
            f"{summary}\n\nTo resolve this, run `scripts/rebase.sh {tag}`.",
            "",
        )
    clone.run("add", "--all")
    tree = clone.text("write-tree")

    print("Running scripts/test.sh.", flush=True)
    env = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    done = subprocess.run(
        [clone.root / "scripts/test.sh"],
        cwd=clone.root,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    print(done.stdout)
    if done.returncode == 0:
        passed = "`scripts/test.sh` passes with no GPU. Before merging, run it on one."
        return True, f"{summary}\n\n{passed}", tree
    log = "\n".join(
        f"    {line[:200]}" for line in done.stdout.splitlines()[-_LOG_LINES:]
    )
    return False, f"{summary}\n\n`scripts/test.sh` fails:\n\n{log}", tree


def _exists(project: Git, kind: str, title: str) -> bool:
    search = ("--state", "all", "--search", f'"{title}" in:title', "--json", "title")
    return {"title": title} in json.loads(_gh(project, kind, "list", *search))


def _create(project: Git, kind: str, title: str, body: str, *options: str) -> None:
    print(_gh(project, kind, "create", "--title", title, "--body", body, *options))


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
