# SPDX-License-Identifier: Apache-2.0
"""`rebase`: merge the patches onto another vLLM, and report on each."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from vllm_overlay.carry import UPSTREAM
from vllm_overlay.carry.patch_set import versions, writing
from vllm_overlay.carry.patch_set.full_patch import (
    FullPatch,
    load_releases,
    reuse,
)
from vllm_overlay.carry.patch_set.history import patch_commits
from vllm_overlay.carry.patch_set.stack import assign, open_sets
from vllm_overlay.carry.rebasing import sources
from vllm_overlay.carry.rebasing.plan import Plan, supports
from vllm_overlay.carry.rebasing.report import TOOLS, Report
from vllm_overlay.carry.rebasing.state import Progress, RebaseState
from vllm_overlay.carry.rebasing.trial import try_patches
from vllm_overlay.carry.repository.transaction import editing, write_files
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import check_writable, write_atomically
from vllm_overlay.core.series import Series, in_words
from vllm_overlay.core.settings import private_directories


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
        state = RebaseState(series, private_directories())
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
    private: Sequence[Path] | None = None,
) -> Report:
    """Start a rebase, or with no target, continue the one in progress."""
    sets = open_sets(series, private)
    state = RebaseState(series, [each.root for each in sets[1:]])
    if write and len(sets) == 1:
        writing.require_writable(series)
    if version is not None:
        if (parsed := sources.parse_version(version)) is None:
            raise OverlayError(f"--version is {version!r}. Give one like 0.36.0.")
        version = str(parsed)
    with state.locked():
        if target is None:
            progress, plan, entries = _resume(state, sets)
        else:
            _require_no_edits(state)
            source = sources.find_source(target, upstream)
            old = sources.find_source(base, upstream) if base else None
            plan = Plan.choose(
                sets, version or source.version or "", old.version if old else None
            )
            entries = plan.entries()
            progress = Progress(source.label, source.version, _hash(plan.base, entries))
            progress.base, progress.fixed = plan.base, plan.fixed
        progress.version = version or progress.version
        if write:
            writing.require_writable(plan.moving[0])
        if write and progress.version is None:
            raise OverlayError(
                f"{progress.target} is not at a release, so --write does not know the "
                "version to add. Give it with --version."
            )
        if target is not None:
            old = old or sources.find_base(plan.base, source)
            below = plan.below(plan.base), plan.below(progress.version or plan.base)
            state.start(old, source, entries, below)
        with state.trying(progress):
            outcomes = try_patches(state.scratch, entries, progress, series.overlay)
        report = Report(plan.base, progress.target, progress.version, outcomes)
        print(report, end="\n\n")
        _conclude(state, progress, plan, report, write)
    return report


def _conclude(
    state: RebaseState, progress: Progress, plan: Plan, report: Report, write: bool
) -> None:
    command = "vllm-overlay rebase" if plan.sets[0].is_bundled else "scripts/rebase.sh"
    for name in (row.name for row in report.patches if row.state == "upstream"):
        print(f"{name} can go: {report.target} has it. Older releases keep it.")
    if report.needs_work:
        task = (
            f"Resolve the conflicts of {progress.stopped_at} and `git add` the files"
            if progress.stopped_at
            else "Correct the API problems"
        )
        print(f"Nothing was written. {task} in\n  {state.root}")
        if any(each.in_tools for row in report.patches for each in row.problems):
            print(f"Files under {TOOLS}/ are in this project. Correct those here.")
        print(f"Then run {command} --continue.")
    elif write:
        with editing(*(each.root for each in plan.moving)):
            _require_same_patches(state, progress, plan)
            _write(state, progress, plan, report)
        state.remove()
        for series in plan.moving:
            supported = in_words(series.releases())
            if series.private:
                print(f"The patches in {series.root} are now for vLLM {supported}.")
                continue
            print(f"The patches are now for vLLM {supported}. Test each with")
            for release in series.releases():
                print(f"  scripts/test.sh --vllm {release}")
    elif progress.edited:
        print(f"All is resolved. Save it with {command} --continue --write.")
    else:
        state.remove()
        print("No patch needs work. --write would save the result.")


def _write(state: RebaseState, progress: Progress, plan: Plan, report: Report) -> None:
    old, scratch, version = plan.entries(), state.scratch, str(report.version)
    taken = [patch.name for patch in report.patches if patch.state == "upstream"]
    commits = patch_commits(scratch, old) if len(taken) < len(old) else {}
    if lost := set(old) - set(commits) - set(taken):
        raise OverlayError(
            f"the commit of {', '.join(sorted(lost))} is gone from {state.root}. "
            "Restore it, or start again after --abort."
        )
    owner, changes = assign(commits, plan.moving), {}
    for series in plan.moving:
        releases = load_releases(series)
        own = releases[series.release()]
        known = [own, *releases.values()]
        new = {
            name: reuse(
                scratch,
                commit,
                name,
                (entries[name] for entries in known if name in entries),
                series.private,
            )
            for name, commit in commits.items()
            if owner[name] == series
        }
        # One that requires a patch which the base lacks took no part.
        order = writing.merged_order(list(new), (n for n in own if n not in taken))
        new = {name: new.get(name) or own[name] for name in order}
        gone = [name for name in taken if name in own]
        changes[series] = versions.with_release(series, version, new, gone)
    progress.writing = True
    state.save(progress)
    for series, files in changes.items():
        write_files(series.root, files)


def _resume(
    state: RebaseState, sets: list[Series]
) -> tuple[Progress, Plan, dict[str, FullPatch]]:
    progress = state.load()
    if progress is None:
        raise OverlayError("no rebase is in progress. Start one with a TARGET.")
    plan = Plan(sets, progress.base or sets[0].base_version(), progress.fixed)
    _require_same_patches(state, progress, plan)
    entries = plan.entries()
    state.take_edits(progress, entries)
    return progress, plan, entries


def _require_same_patches(state: RebaseState, progress: Progress, plan: Plan) -> None:
    # A --write that was killed may have saved some sets, or all of them.
    is_saved = progress.writing and any(
        supports(each, str(progress.version)) for each in plan.moving
    )
    if progress.series != _hash(plan.base, plan.entries()) and not is_saved:
        raise OverlayError(
            "the patch set has changed since this rebase began. Undo that change, or "
            f"save what you need from {state.root}, --abort, and start again."
        )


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
