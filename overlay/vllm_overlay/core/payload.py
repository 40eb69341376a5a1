# SPDX-License-Identifier: Apache-2.0
"""What a patch means for an installed vLLM, as opposed to a checkout.

The two differ where vLLM's build vendors a package into `vllm/third_party/`. A patch
then ships `vllm/third_party/patches/PACKAGE/`, with new files at their paths in the
package and `*.patch` files for the others, and edits `cmake/` so that the build
applies them. An install has the package and no build, so here they apply directly.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from vllm_overlay.core.diff import FileDiff
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.patch import Patch, parse_diffs
from vllm_overlay.core.paths import check_path
from vllm_overlay.core.series import Series
from vllm_overlay.core.text import read_text

VENDORED = "vllm/third_party"
_FOR_VENDORED = f"{VENDORED}/patches/"


@dataclass(frozen=True)
class Payload:
    diffs: tuple[FileDiff, ...]
    # By each new file's path in the install, its path below overlay/.
    files: dict[str, str]
    # The vendored packages that it changes.
    packages: frozenset[str]


def payload_of(patch: Patch, series: Series) -> Payload:
    diffs = [diff for diff in patch.diffs if diff.path.startswith("vllm/")]
    files, packages = {}, set()
    for path in sorted(patch.ships):
        if not path.startswith(_FOR_VENDORED):
            files[path] = path
            continue
        package, _, rest = path.removeprefix(_FOR_VENDORED).partition("/")
        if is_vendored_patch(path):
            diffs += vendored_diffs(series.overlay, path)
        elif rest:
            files[f"{VENDORED}/{package}/{rest}"] = path
        else:
            continue  # It is for the build alone.
        packages.add(package)
    return Payload(tuple(diffs), files, frozenset(packages))


def is_vendored_patch(path: str) -> bool:
    below = path.startswith(_FOR_VENDORED)
    return below and path.endswith(".patch") and path.count("/") == 4


def vendored_diffs(root: Path, path: str) -> list[FileDiff]:
    """Read a vendored package's patch, and give its diffs their paths in a wheel."""
    package, text = path.split("/")[-2], read_text(root / path)
    try:
        diffs = [
            replace(
                diff,
                path=f"{VENDORED}/{package}/{diff.path}",
                source=diff.source and f"{VENDORED}/{package}/{diff.source}",
            )
            for diff in parse_diffs(text)
        ]
        for each in (each for diff in diffs for each in diff.paths):
            check_path(each)
    except OverlayError as error:
        raise OverlayError(
            f"{root / path}: {error}. Restore the patch from version control."
        ) from None
    return diffs
