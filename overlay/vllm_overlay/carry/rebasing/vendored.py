# SPDX-License-Identifier: Apache-2.0
"""Check the hunks for vendored packages, which only a release's wheel holds."""

from collections.abc import Iterable
from pathlib import Path

from vllm_overlay.carry.rebasing.downloads import wheel_files
from vllm_overlay.carry.rebasing.report import Outcome, Problem
from vllm_overlay.core.applier import apply_to_bytes
from vllm_overlay.core.diff import FileDiff
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.payload import is_vendored_patch, vendored_diffs
from vllm_overlay.core.text import read_if_file


def check_vendored(
    outcome: Outcome, root: Path, paths: Iterable[str], version: str | None
) -> None:
    """Add to the outcome what is wrong with those of `paths` that are such patches."""
    patches: dict[str, list[FileDiff]] = {}
    for path in sorted(filter(is_vendored_patch, paths)):
        try:
            if (root / path).exists():
                patches[path] = vendored_diffs(root, path)
        except OverlayError as error:
            outcome.problems.append(Problem(path, 1, str(error)))
    if not patches:
        return
    wanted = {diff.path for diffs in patches.values() for diff in diffs}
    files, place = {path: read_if_file(root / path) for path in wanted}, "the target"
    if not any(files.values()):  # Only a tree that has been built holds the package.
        if version is None:
            reason = "the target is not a release, so it has no wheel"
            outcome.notes += (f"{path} was not checked: {reason}" for path in patches)
            return
        try:
            files, place = wheel_files(version, wanted), f"the wheel of vLLM {version}"
        except OverlayError as error:
            message = (
                f"it was not checked: {error}. Continue once there is a wheel, or "
                "rebase onto an unpacked tree that holds the vendored package"
            )
            outcome.problems += (Problem(path, 1, message) for path in patches)
            return
    for path, diffs in patches.items():
        for diff in diffs:
            try:
                files[diff.path] = apply_to_bytes(diff, files[diff.path])
            except OverlayError as error:
                message = f"in {place}, {error}"
                outcome.problems.append(Problem(path, 1, message))
