# SPDX-License-Identifier: Apache-2.0
"""Try every remaining patch on the target, going on past those that fail."""

import tempfile
from dataclasses import replace
from pathlib import Path

import jedi

from vllm_overlay.carry.patch_set.full_patch import FullPatch
from vllm_overlay.carry.rebasing import cherry_pick
from vllm_overlay.carry.rebasing.api import Comparison
from vllm_overlay.carry.rebasing.report import Outcome
from vllm_overlay.carry.rebasing.state import Progress
from vllm_overlay.carry.rebasing.suite_files import suite_files
from vllm_overlay.carry.rebasing.vendored import check_vendored
from vllm_overlay.carry.repository import messages
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.core.output import announce


def try_patches(
    scratch: ScratchRepository,
    entries: dict[str, FullPatch],
    progress: Progress,
    overlay: Path | None = None,
) -> list[Outcome]:
    """Leave the checkout at the first conflict, or else with all patches on it.

    `overlay` is the directory that has the patches' checks and benchmarks.
    """
    outcomes: list[Outcome] = []
    failed: list[FullPatch] = []
    settled = dict(progress.settled)
    start = resume = scratch.text("rev-parse", "HEAD")
    try:
        for name, entry in entries.items():
            if name in settled:
                outcomes.append(Outcome(name, settled[name]))
                continue
            announce(f"Merging {name}")
            outcomes.append(cherry_pick.pick(scratch, entry, failed))
            if outcomes[-1].failed:
                failed.append(entry)
            elif not failed:
                settled[name] = outcomes[-1].state
                resume = scratch.text("rev-parse", "HEAD")
        _check_api(scratch, entries, outcomes, failed, progress.version, overlay)
    except BaseException:
        scratch.reset(start)
        raise
    scratch.reset(resume)
    progress.settled = settled
    if failed:
        cherry_pick.start_pick(scratch, failed[0])
        progress.stopped_at, progress.stopped_on = failed[0].name, resume
    return outcomes


def _check_api(
    scratch: ScratchRepository,
    entries: dict[str, FullPatch],
    outcomes: list[Outcome],
    failed: list[FullPatch],
    version: str | None,
    overlay: Path | None,
) -> None:
    if not entries:
        return
    commits = messages.applied_commits(scratch)
    # The modules of a patch that did not merge can be checked all the same.
    for entry in failed:
        scratch.write(
            {p: data for p, data in entry.ships.items() if not scratch.read(p)}
        )
    with tempfile.TemporaryDirectory(prefix="vllm-overlay-") as temporary:
        base = Path(temporary, "base")
        index = f"{temporary}/index"
        scratch.run(
            "read-tree", cherry_pick.original(list(entries)[-1]), GIT_INDEX_FILE=index
        )
        scratch.run(
            "checkout-index", "--all", f"--prefix={base}/", GIT_INDEX_FILE=index
        )
        # Names that a failed patch adds are missing for that reason, and no other.
        for path in (path for entry in failed for path in entry.edits):
            if (data := scratch.blob(cherry_pick.BASE, path)) is not None:
                ScratchRepository(base).write({path: data})
        jedi.settings.cache_directory = temporary
        ours = {path for entry in entries.values() for path in entry.ships}
        comparison, seen = Comparison(scratch.root, base, ours), set[str]()
        for number, outcome in enumerate(outcomes, 1):
            announce(f"Checking the API of {outcome.name} ({number}/{len(outcomes)})")
            commit = commits.get(outcome.name)
            if commit:
                paths = scratch.changed(commit.parents[0], commit.id)
            else:
                paths = list(entries[outcome.name].ships) if outcome.failed else []
            check_vendored(outcome, scratch.root, paths, version)
            for path in paths:
                if not path.endswith(".py") or scratch.read(path) is None:
                    continue
                lines = None
                if commit and scratch.resolve(f"{commit.id}^:{path}"):
                    lines = _lines_from(scratch, commit.id, path)
                outcome.problems += comparison.of(path, lines)
            # A file that several patches use is reported with the first.
            tools = set(suite_files(overlay, outcome.name) if overlay else ()) - seen
            seen |= tools
            for path in sorted(tools):
                outcome.problems += (
                    replace(problem, file=f"overlay/{path}")
                    for problem in comparison.of(path, root=overlay)
                )
            outcome.notes += map(str, sorted(comparison.unchecked))
            comparison.unchecked.clear()


def _lines_from(scratch: ScratchRepository, commit: str, path: str) -> set[int]:
    blame = scratch.text("blame", "-l", "-s", "HEAD", "--", path).split("\n")
    return {number for number, line in enumerate(blame, 1) if line.startswith(commit)}
