# SPDX-License-Identifier: Apache-2.0
"""Self-contained patches, new files included, that plain `git am` takes."""

from pathlib import Path

from vllm_overlay.carry.patch_set.full_patch import FORMAT_PATCH, FullPatch
from vllm_overlay.carry.patch_set.rendering import render
from vllm_overlay.carry.repository import messages
from vllm_overlay.carry.repository.journal import Journal
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.carry.repository.transaction import write_files
from vllm_overlay.core.applier import Changes
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.patch import SIGNATURE, Patch
from vllm_overlay.core.text import encode


def write_mailbox(directory: Path, entries: list[FullPatch]) -> list[Path]:
    Journal(directory).recover()
    files: Changes = {
        f"{number:04}-{entry.name}.patch": _mail(entry)
        for number, entry in enumerate(entries, 1)
    }
    others = [file.name for file in directory.glob("*.patch") if file.name not in files]
    if others or (directory / "series").exists():
        raise OverlayError(
            f"{directory} already holds {min(others, default='a series')}. Give "
            "--mailbox a directory of its own."
        )
    write_files(directory, files)
    return [directory / name for name in files]


def _mail(entry: FullPatch) -> bytes:
    with ScratchRepository.holding({}) as scratch:
        scratch.commit(messages.without(entry.header, "Requires"))
        heading = scratch.run(*FORMAT_PATCH, "--no-signature").rstrip(b"\n")
        scratch.write(entry.ships)
        scratch.commit(entry.header)
        new_files = scratch.run("diff", "--binary", "--full-index", "HEAD^", "HEAD")
        diff = _diff(entry.patch) + new_files
        summary = scratch.run("apply", "--stat", "--summary", stdin=diff)
    return b"%s\n\n---\n%s\n%s-- \n%s\n\n" % (heading, summary, diff, encode(SIGNATURE))


def _diff(patch: Patch) -> bytes:
    """One that `export` wrote keeps its hashes, which `git am --3way` needs."""
    is_exported = patch.text.rstrip().endswith(f"\n{SIGNATURE}")
    is_as_git = is_exported and not patch.is_relative
    return encode(patch.diff_text) if is_as_git else render(patch.diffs)
