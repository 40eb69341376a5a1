# SPDX-License-Identifier: Apache-2.0
"""Download vLLM's source distributions. None of their code is run."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.settings import Settings


def unpacked_release(version: str) -> Path:
    """Return the release's source tree, from the cache if it is there."""
    tree = Settings.from_environment().cache / "releases" / version
    if not tree.is_dir():
        tree.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=tree.parent) as scratch:
            unpacked = _download(version, Path(scratch, "source"))
            with suppress(OSError):  # Another run got there first.
                unpacked.rename(tree)
    return tree


def _download(version: str, directory: Path) -> Path:
    # Not `pip download`, which runs setup.py and so installs torch.
    from unearth import PackageFinder

    index = os.environ.get("PIP_INDEX_URL", "").split()
    finder = PackageFinder(
        index_urls=index, no_binary={":all:"}, ignore_compatibility=True
    )
    advice = "Check the version and the network, set PIP_INDEX_URL, or give a checkout."
    try:
        found = finder.find_best_match(f"vllm=={version}").best
        tree = found and finder.download_and_unpack(found.link, directory)
    except Exception as error:  # unearth passes on its HTTP client's own types.
        raise OverlayError(
            f"cannot download vLLM {version}: {error}. {advice}"
        ) from None
    if not tree:
        raise OverlayError(f"found no source distribution of vLLM {version}. {advice}")
    return tree
