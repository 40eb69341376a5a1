# SPDX-License-Identifier: Apache-2.0
"""A change to import: from a patch file, a range of commits or a pull request."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from vllm_overlay.carry import UPSTREAM
from vllm_overlay.carry.importing.drifted import merge_diffs
from vllm_overlay.carry.patch_set.full_patch import changed_files
from vllm_overlay.carry.patch_set.history import name_after
from vllm_overlay.carry.repository import messages
from vllm_overlay.carry.repository.git import Git, GitError, Header
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.core.applier import Changes
from vllm_overlay.core.diff import FileDiff
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import announce
from vllm_overlay.core.patch import (
    Patch,
    in_package,
    messages_of,
    parse_private_diffs,
    patch_name,
    trailers,
)
from vllm_overlay.core.paths import check_path, is_left_out
from vllm_overlay.core.text import read_text

_PULL_REQUEST = re.compile(r"#?([0-9]+)|(\w+://.+?)/pull/([0-9]+)([./?#].*)?")
_RANGE = re.compile(r"(.+?)\.\.\.?(.*)")


@dataclass(frozen=True)
class Change:
    name: str
    header: Header
    # Where it came from, in words.
    origin: str
    # The paths that it changes. Those that it removes have None.
    touched: Changes
    left_out: list[str]
    # Makes the change in a repository that holds those paths. Returns the conflicts.
    merge: Callable[[ScratchRepository], list[str]]
    # From the `Requires:` lines of its messages.
    requires: list[str]
    # If it came as a file.
    diffs: Sequence[FileDiff] = ()
    # Whether its author knows nothing of these patch sets.
    is_foreign: bool = False


def find_change(source: str, checkout: Path, upstream: str, work: Path) -> Change:
    """`work` is an empty directory, which must last until the change is merged."""
    source = source.strip()
    if (file := Path(source).expanduser()).exists() and not file.is_dir():
        return _from_file(file)
    if found := _PULL_REQUEST.fullmatch(source):
        url = found[2] if found[2] and upstream == UPSTREAM else upstream
        return _from_pull_request(url, int(found[1] or found[3]), work)
    if (found := _RANGE.fullmatch(source)) and not source.endswith((".patch", ".diff")):
        return _from_range(Git(checkout), found[1], found[2] or "HEAD")
    raise OverlayError(
        "there is no such file. Give a diff or mailbox file, a range of commits such "
        "as main..fix, or a pull request's number or URL"
    )


def _from_file(file: Path) -> Change:
    text, name = read_text(file), patch_name(file.name)
    diffs, left_out = in_package(parse_private_diffs(text))
    if ships := trailers(messages_of(text), "Ships"):
        raise OverlayError(f"it names {ships[0]}, but does not hold it. Copy the patch")
    with ScratchRepository.holding({}) as scratch:
        header = messages.header_of(Patch(name, text, (), (), ()), scratch)
    touched: Changes = {}
    for diff in diffs:
        touched |= dict.fromkeys(diff.paths) | {
            diff.path: None if diff.deletes else b""
        }
    readable = os.fsencode(file.name).decode(errors="backslashreplace")
    origin = f"the file {' '.join(readable.split())}"
    merge, requires = partial(merge_diffs, diffs), _requires(messages_of(text))
    return Change(name, header, origin, touched, left_out, merge, requires, diffs)


def _requires(text: str) -> list[str]:
    """Less the patches that are among these commits themselves."""
    own = trailers(text, messages.APPLIED)
    return [name for name in trailers(text, "Requires") if name not in own]


def _from_pull_request(url: str, number: int, work: Path) -> Change:
    public = re.sub(r"(?<=://)[^/]*@", "", url).rstrip("/").removesuffix(".git")
    announce(f"Fetching pull request {number} from {public}")
    git = Git(work)
    git.run("init", "--quiet", "--bare")
    location = str(Path(url).resolve()) if Path(url).is_dir() else url
    git.run("remote", "add", "--", "origin", location)
    refs = ("HEAD:refs/main", f"refs/pull/{number}/head:refs/pull")
    try:
        # Git fetches each file's contents when they are read.
        git.run("fetch", "--quiet", "--no-tags", "--filter=blob:none", "origin", *refs)
    except GitError as error:
        raise OverlayError(
            f"{str(error).replace(url, public)}\nCheck the number, the network and "
            "--upstream, or save the pull request's diff and import that file"
        ) from None
    # If a merge commit took it, then compare it with the branch before that.
    after = ("--ancestry-path", "--topo-order", "refs/pull..refs/main")
    merges = git.text("rev-list", "--merges", *after).split()
    change = _from_range(git, f"{merges[-1]}^" if merges else "refs/main", "refs/pull")
    origin = f"{public}/pull/{number}, {change.origin}"
    return replace(change, name=f"pr-{number}", origin=origin, is_foreign=True)


def _from_range(git: Git, start: str, end: str) -> Change:
    ends = [git.resolve(f"{each}^{{commit}}") for each in (start, end)]
    if ends[0] is None or ends[1] is None or "-" in (start[0], end[0]):
        raise OverlayError(
            f"there is no such file, and {git.root.resolve()} has no such commits. "
            "Give the repository that has them with --checkout"
        )
    new = ends[1]
    if not (commits := git.commits("--no-merges", f"{ends[0]}..{new}")):
        raise OverlayError("it has no commits. A range goes from old to new")
    old = git.text("merge-base", ends[0], new)
    changed = changed_files(git, old, new)
    paths = [path for path in changed if not is_left_out(path)]
    for path in paths:
        check_path(path)

    def merge(scratch: ScratchRepository) -> list[str]:
        copy = scratch.copy_change(git, old, new, paths, Header("Copy"))
        if scratch.succeeds("cherry-pick", "--no-commit", copy):
            return []
        return scratch.unmerged() or paths

    header, origin = commits[-1].header, f"commits {old[:12]}..{new[:12]}"
    left_out = list(filter(is_left_out, changed))
    name, touched = name_after(header.subject), git.blobs(new, paths)
    requires = _requires("\n".join(each.header.message for each in commits))
    return Change(name, header, origin, touched, left_out, merge, requires)
