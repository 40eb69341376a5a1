# SPDX-License-Identifier: Apache-2.0
"""The verbs that look after the merged tree: `status`, `build` and `prune`."""

import compileall
import json
from dataclasses import asdict, replace

from vllm_overlay.core import cache
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.install import Install
from vllm_overlay.core.merge import Merge, current_merge, try_merge
from vllm_overlay.core.output import format_table
from vllm_overlay.core.series import Series, in_words
from vllm_overlay.core.settings import Settings


def status(as_json: bool) -> None:
    settings = Settings.from_environment()
    merged = try_merge(Series.default(), Install.find(), settings)
    _print_status(replace(merged, digest=None) if merged.refusal else merged, as_json)
    if merged.refusal:
        raise OverlayError(merged.refusal)


def _print_status(merged: Merge, as_json: bool) -> None:
    directory = Settings.from_environment().cache
    tree = cache.tree_path(merged, directory) if merged.digest else None
    releases = Series.default().releases()
    if as_json:
        report = {
            "vllm_version": merged.vllm_version,
            "digest": merged.digest,
            "tree": tree and str(tree),
            "patches": [asdict(patch) for patch in merged.patches],
            "supported_releases": releases,
        }
        print(json.dumps(report, indent=2))
        return
    print(f"vLLM    {merged.vllm_version} in {merged.install.package}")
    print(f"serves  vLLM {in_words(releases)}")
    if merged.refusal:
        print("digest  none: vLLM would not start")
    elif tree is None:
        print("digest  none: the installed package runs as it is")
    else:
        print(f"digest  {merged.digest}")
        print(f"tree    {tree}{'' if tree.exists() else ' (not built yet)'}")
    rows = [(patch.name, patch.state, patch.reason) for patch in merged.patches]
    print("\n" + format_table(("patch", "state", "reason"), rows))


def build() -> None:
    merged = current_merge()
    if merged.digest is None:
        print("Nothing to build: the installed package runs as it is.")
        return
    tree = cache.acquire(merged, Settings.from_environment().cache)
    # Whoever runs a prebuilt tree may be unable to save bytecode in it.
    for path, data in merged.changes.items():
        if data is not None:
            compileall.compile_file(tree / path, quiet=2)
    print(tree)


def prune(everything: bool) -> None:
    directory = Settings.from_environment().cache
    keep = None if everything else cache.tree_path(current_merge(), directory)
    outcomes = cache.prune(directory, keep)
    for tree, outcome in outcomes:
        print(f"{tree}: {outcome}")
    if not outcomes:
        print(f"No trees in {directory}.")
