# SPDX-License-Identifier: Apache-2.0
"""`follow`: rebase onto vLLM's newest release, test, and tell the project.

All work happens in a temporary clone. A release that passes becomes a pull request,
and one that needs work becomes an issue. Later runs repeat neither. What has
drifted on the main branch is kept in one issue.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from packaging.version import Version

from vllm_overlay.carry.patch_set import writing
from vllm_overlay.carry.patch_set.stack import open_sets
from vllm_overlay.carry.publish import (
    MAIN,
    Finding,
    is_published,
    publish_finding,
    repository_of,
    require_gh,
)
from vllm_overlay.carry.rebase import rebase_series
from vllm_overlay.carry.rebasing import sources
from vllm_overlay.carry.rebasing.plan import supports
from vllm_overlay.carry.rebasing.state import RebaseState
from vllm_overlay.carry.repository.git import Git
from vllm_overlay.core.output import check_writable
from vllm_overlay.core.series import Series, version_order
from vllm_overlay.core.text import decode

# The tests need no token, and must find the clone's own overlay.
_WITHHELD = ("GH_TOKEN", "GITHUB_TOKEN", "PYTHONPATH")
_LOG_LINES = 60
_SUMMARY_LIMIT = 50_000


def follow(
    upstream: str, publish: bool, save: Path | None = None, main: bool = False
) -> int:
    sets = open_sets(Series.default())
    if len(sets) == 1:
        writing.require_writable(sets[0])
    check_writable(save, "--save")
    if publish:
        require_gh()
    finding = (_follow_main if main else _follow_release)(sets, upstream, publish)
    if save:
        finding.save(save)
    elif finding.tag and not (publish or main):
        kind = "a pull request" if finding.passed else "an issue"
        print(f"--publish would open {kind}.")
    return bool(finding.tag) and not (finding.passed or publish or save)


def _follow_main(sets: list[Series], upstream: str, publish: bool) -> Finding:
    """Only report: nothing is written, and no code of vLLM's runs."""
    project = repository_of(next(s for s in sets if not s.is_bundled).root)
    with tempfile.TemporaryDirectory(prefix="vllm-overlay-") as scratch:
        finding = _attempt(project, sets, Path(scratch).resolve(), MAIN, upstream)
    if publish:
        publish_finding(project, finding)
    return finding


def _follow_release(sets: list[Series], upstream: str, publish: bool) -> Finding:
    tags = sources.remote_tags(upstream)
    if sets[0].is_bundled:  # Only the private sets can move.
        tags = [tag for tag in tags if supports(sets[0], tag.removeprefix("v"))]
    # A private set that names no base is taken to be for the oldest release.
    bases = (each.base_version() or sets[0].releases()[-1] for each in sets)
    base = min(bases, key=version_order)
    if (tag := newest_tag(tags, base)) is None:
        print(f"No release is newer than {base}.")
        return Finding()
    behind = next(s for s in sets if not supports(s, str(Version(tag))))
    project = repository_of(behind.root)
    if publish and is_published(project, "pr", tag):
        return Finding()
    with tempfile.TemporaryDirectory(prefix="vllm-overlay-") as scratch:
        finding = _attempt(project, sets, Path(scratch).resolve(), tag, upstream)
    if publish:
        publish_finding(project, finding)
    return finding


def newest_tag(tags: list[str], base: str) -> str | None:
    """The newest final release after the base. Release candidates do not count."""
    releases = {
        version: tag
        for tag in tags
        if tag.startswith("v") and (version := sources.parse_version(tag))
        if not version.is_prerelease and version > Version(base)
    }
    return releases[max(releases)] if releases else None


def _attempt(
    project: Git, sets: list[Series], work: Path, tag: str, upstream: str
) -> Finding:
    clone = Git(work / "project")
    project.run("clone", "--quiet", ".", clone.root)
    series, private, notes = sets[0], [], []
    for number, each in enumerate(sets):
        root = each.root.resolve()
        if root.is_relative_to(project.root) and not each.is_bundled:
            copy = clone.root / root.relative_to(project.root)
        elif each.private:
            copy = shutil.copytree(root, work / str(number))
            notes.append(f"{root.name}/ is in another repository. Rebase it there too.")
        else:
            continue
        if each.private:
            private.append(copy)
        else:
            series = Series(copy / "overlay")
    try:
        target = f"refs/heads/{MAIN}" if tag == MAIN else tag
        report = rebase_series(series, target, tag != MAIN, upstream, private=private)
    finally:
        RebaseState(series, private).remove()
    summary = "\n\n".join([str(report)[:_SUMMARY_LIMIT], *notes])
    if report.needs_work:
        advice = f"To resolve this, run `vllm-overlay rebase {tag}`."
        return Finding(tag, False, f"{summary}\n\n{advice}")
    if tag == MAIN:
        return Finding(tag, True, summary)
    clone.run("add", "--all")
    tree = clone.text("write-tree")
    diff = decode(clone.run("diff-tree", "--patch", "--binary", "HEAD", tree))
    passed, verdict = _test(clone.root, private)
    return Finding(tag, passed, f"{summary}\n\n{verdict}", diff)


def _test(root: Path, private: list[Path]) -> tuple[bool, str]:
    if not (root / "scripts/test.sh").exists():
        return True, "No test ran, because the repository has no `scripts/test.sh`."
    print("Running scripts/test.sh.", flush=True)
    env = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    done = subprocess.run(
        [root / "scripts/test.sh"],
        cwd=root,
        env=env | {"VLLM_OVERLAY_PATCHES": os.pathsep.join(map(str, private))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    print(done.stdout)
    if done.returncode == 0:
        return (
            True,
            "`scripts/test.sh` passes with no GPU. Before merging, run it on one.",
        )
    log = "\n".join(
        f"    {line[:200]}" for line in done.stdout.splitlines()[-_LOG_LINES:]
    )
    return False, f"`scripts/test.sh` fails:\n\n{log}"
