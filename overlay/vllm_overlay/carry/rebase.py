# SPDX-License-Identifier: Apache-2.0
"""`rebase`: merge the patches onto another vLLM, and report on each."""

import hashlib
import json
from pathlib import Path

from vllm_overlay.carry import UPSTREAM
from vllm_overlay.carry.patch_set import versions, writing
from vllm_overlay.carry.patch_set.full_patch import (
    FullPatch,
    Releases,
    load_releases,
    reuse,
)
from vllm_overlay.carry.patch_set.history import patch_commits
from vllm_overlay.carry.rebasing import sources
from vllm_overlay.carry.rebasing.report import TOOLS, Report
from vllm_overlay.carry.rebasing.state import Progress, RebaseState
from vllm_overlay.carry.rebasing.trial import try_patches
from vllm_overlay.carry.repository.transaction import write_files
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import check_writable, write_atomically
from vllm_overlay.core.series import Series, in_words, version_order


def rebase(
    target: str | None,
    write: bool,
    report_file: Path | None,
    resume: bool,
    abort: bool,
    upstream: str,
    base: str | None,
    version: str | None,
) -> int:
    series = Series.default()
    if abort:
        state = RebaseState(series)
        with state.locked():
            state.remove()
        print("No rebase is in progress now.")
        return 0
    if resume == (target is not None):
        raise OverlayError("give either a TARGET or --continue.")
    check_writable(report_file, "--report")
    report = rebase_series(series, target, write, upstream, base, version)
    if report_file:
        write_atomically(
            report_file, f"{json.dumps(report.as_json(), indent=2)}\n".encode()
        )
    return report.needs_work


def rebase_series(
    series: Series,
    target: str | None,
    write: bool,
    upstream: str = UPSTREAM,
    base: str | None = None,
    version: str | None = None,
) -> Report:
    """Start a rebase, or with no target, continue the one in progress."""
    if write:
        writing.require_writable(series)
    if version is not None and sources.parse_version(version) is None:
        raise OverlayError(f"--version is {version!r}. Give one like 0.36.0.")
    releases, state = load_releases(series), RebaseState(series)
    with state.locked():
        if target is None:
            progress = _resume(state, series, releases)
        else:
            _require_no_edits(state)
            source = sources.find_source(target, upstream)
            old = sources.find_source(base, upstream) if base else None
            near = (old and old.version) or version or source.version or ""
            release = series.for_version(near.removeprefix("v")).release()
            digest = _hash(release, releases[release])
            progress = Progress(source.label, source.version, digest, base=release)
        series = series.for_version(progress.base)
        entries = releases[series.release()]
        if version is not None:
            progress.version = str(sources.parse_version(version))
        if write and progress.version is None:
            raise OverlayError(
                f"{progress.target} is not at a release, so --write does not know the "
                "version to add. Give it with --version."
            )
        if target is not None:
            old = old or sources.find_base(series.release(), source)
            state.start(old, source, entries)
        outcomes = try_patches(state.scratch, entries, progress, series.overlay)
        state.save(progress)
        report = Report(series.release(), progress.target, progress.version, outcomes)
        print(report, end="\n\n")
        _conclude(state, progress, series, releases, report, write)
    return report


def _conclude(
    state: RebaseState,
    progress: Progress,
    series: Series,
    releases: Releases,
    report: Report,
    write: bool,
) -> None:
    if report.needs_work:
        task = (
            f"Resolve the conflicts of {progress.stopped_at} and `git add` the files"
            if progress.stopped_at
            else "Correct the API problems"
        )
        print(f"Nothing was written. {task} in\n  {state.root}")
        if any(each.in_tools for row in report.patches for each in row.problems):
            print(f"Files under {TOOLS}/ are in this project. Correct those here.")
        print("Then run scripts/rebase.sh --continue.")
    elif write:
        _write(state, series, releases, report)
        state.remove()
        supported = series.releases()
        print(f"The patches are now for vLLM {in_words(supported)}. Test each with")
        for release in supported:
            print(f"  scripts/test.sh --vllm {release}")
    elif progress.edited:
        print("All is resolved. Save it with scripts/rebase.sh --continue --write.")
    else:
        state.remove()
        print("No patch needs work. --write would save the result.")


def _write(
    state: RebaseState, series: Series, releases: Releases, report: Report
) -> None:
    old, scratch, version = releases[report.base], state.scratch, str(report.version)
    taken = [patch.name for patch in report.patches if patch.state == "upstream"]
    commits = patch_commits(scratch, old) if len(taken) < len(old) else {}
    if lost := set(old) - set(commits) - set(taken):
        raise OverlayError(
            f"the commit of {', '.join(sorted(lost))} is gone from {state.root}. "
            "Restore it, or start again after --abort."
        )
    known = [old, *releases.values()]
    new = {
        name: reuse(scratch, commit, name, (e[name] for e in known if name in e))
        for name, commit in commits.items()
    }
    # Modules are shared, so the other releases get the edited and the added ones.
    result = {
        release: {
            name: entry.with_message(entry.header, entry.ships | new[name].ships)
            if name in new
            else entry
            for name, entry in entries.items()
        }
        for release, entries in releases.items()
    } | {version: new}
    order = sorted(result, key=version_order, reverse=True)
    gone = [old[name] for name in taken if not any(name in e for e in result.values())]
    writing.require_committed(series, gone)
    changes = writing.changes_between(series, releases, {v: result[v] for v in order})
    changes |= versions.changes_for(series, order, taken if version == order[0] else [])
    write_files(series.overlay.parent, changes)


def _resume(state: RebaseState, series: Series, releases: Releases) -> Progress:
    progress = state.load()
    if progress is None:
        raise OverlayError("no rebase is in progress. Start one with a TARGET.")
    entries = releases[release := series.for_version(progress.base).release()]
    if progress.series != _hash(release, entries):
        raise OverlayError(
            "the patch set has changed since this rebase began. Undo that change, or "
            f"save what you need from {state.root}, --abort, and start again."
        )
    state.take_edits(progress, entries)
    return progress


def _require_no_edits(state: RebaseState) -> None:
    progress = state.load()
    if progress and progress.edited:
        raise OverlayError(
            f"the rebase onto {progress.target} in {state.root} has your edits. "
            "Go on with --continue, or discard them with --abort."
        )


def _hash(release: str, entries: dict[str, FullPatch]) -> str:
    parts = [(entry.patch.text, entry.ships) for entry in entries.values()]
    return hashlib.sha256(ascii((release, parts)).encode()).hexdigest()
