# SPDX-License-Identifier: Apache-2.0
"""`apply`: put the patches onto a vLLM source tree, one commit each."""

from pathlib import Path

from vllm_overlay.carry.patch_set.full_patch import FullPatch
from vllm_overlay.carry.patch_set.matching import release_of
from vllm_overlay.carry.patch_set.stack import load_stacks, open_sets
from vllm_overlay.carry.patch_set.synced import Synced
from vllm_overlay.carry.repository.checkout import (
    Directory,
    Repository,
    Step,
    merged_changes,
    open_checkout,
)
from vllm_overlay.carry.reverse import plan_reversal
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.fitting import Misfit
from vllm_overlay.core.output import check_only
from vllm_overlay.core.series import Series, in_words


def apply(checkout: Path, check: bool, reverse: bool, only: list[str] | None) -> None:
    source, sets = open_checkout(checkout), open_sets(Series.default())
    releases = load_stacks(sets)
    release = release_of(source, releases)
    sets, entries = [each.for_version(release) for each in sets], releases[release]
    for each in () if reverse else sets:
        _report_lacking(each, entries, only)
    committed = source.applied()
    known = [*entries, *(committed if reverse else ())]
    upstreamed = [name for each in sets for name in each.upstreamed()]
    names = _select(only, entries, known, upstreamed, reverse)
    start = None
    if reverse:
        steps, start = plan_reversal(source, entries, names)
    else:
        steps = _plan(source, entries, names, in_words(list(releases)))

    if steps:
        source.require_clean(merged_changes(list(steps.values())))
        if not check:
            source.advance([] if start else list(steps.values()), start)
    if isinstance(source, Repository) and not (check or reverse):
        fresh = [name for name in entries if name in steps or name not in committed]
        Synced(source).record(entries, fresh, order=not committed)
    done, idle = (
        ("reversed", "not applied") if reverse else ("applied", "already applied")
    )
    for name in names:
        outcome = f"would be {done}" if check else done
        print(f"{name}: {outcome if name in steps else idle}")


def _report_lacking(
    series: Series, entries: dict[str, FullPatch], only: list[str] | None
) -> None:
    """Name the patches that only other releases have. Asking for one is an error."""
    for name, found in series.patches().items():
        if name in entries:
            continue
        reason = found if isinstance(found, str) else "a patch that it requires is too"
        if only is None:
            print(f"{name}: not-applicable, because {reason}")
        elif name in only:
            raise OverlayError(
                f"{name} is not-applicable on vLLM {series.release()}, because "
                f"{reason}. Leave it out of --only, or use another release."
            )


def _select(
    only: list[str] | None,
    entries: dict[str, FullPatch],
    known: list[str],
    upstreamed: list[str],
    reverse: bool,
) -> list[str]:
    """The named patches with what they require, or in reverse, what requires them."""
    known = list(dict.fromkeys(known))
    if only is None:
        return known
    check_only(only, known, also=upstreamed)
    chosen = set(only)
    for entry in entries.values() if reverse else reversed(entries.values()):
        if reverse and chosen & set(entry.patch.requires):
            chosen.add(entry.name)
        elif not reverse and entry.name in chosen:
            chosen.update(entry.patch.requires)
    return [name for name in known if name in chosen]


def _plan(
    source: Directory, entries: dict[str, FullPatch], names: list[str], supported: str
) -> dict[str, Step]:
    paths = {path for entry in entries.values() for path in entry.paths}
    commits, steps = source.applied(), {}
    with source.copy_of(paths) as scratch:
        # Last one first, since a later patch may have changed an earlier one's lines.
        present = [
            name
            for name, entry in reversed(entries.items())
            if (name in commits or entry.ships or not entry.is_missing(scratch))
            and entry.take_out(scratch)
        ]
        scratch.reset()
        for entry in (entries[name] for name in names):
            # One that only undoes an earlier patch looks present until that is applied.
            if entry.name in present and (
                entry.name in commits or entry.ships or not entry.is_missing(scratch)
            ):
                continue
            try:
                if entry.edits_are_in(scratch):
                    raise Misfit("its edits are there, but its files differ")
                entry.apply(scratch)
            except Misfit as error:
                commit = commits.get(entry.name)
                if commit and entry.made(source.git, commit):
                    continue  # Applied, and edited by later commits.
                advice = (
                    f"Commit {commit} holds another version of it. Keep that with "
                    "`vllm-overlay export`, or take it out with --reverse."
                    if commit
                    else f"The patches are for vLLM {supported}; scripts/rebase.sh "
                    "moves them to another version."
                )
                raise OverlayError(
                    f"patch {entry.name} does not apply to {source.root}: {error}. "
                    f"Nothing changed. {advice}"
                ) from None
            scratch.commit(entry.header)
            steps[entry.name] = Step(
                entry.commit_header, scratch.last_changes(), scratch.last_modes()
            )
    return steps
