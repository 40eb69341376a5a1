# SPDX-License-Identifier: Apache-2.0
"""Download from vLLM's releases. None of their code is run."""

import os
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from remotezip import RemoteZip

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import announce
from vllm_overlay.core.settings import Settings


def unpacked_release(version: str) -> Path:
    """Return the release's source tree, from the cache if it is there."""
    tree = Settings.from_environment().cache / "releases" / version
    if not tree.is_dir():
        announce(f"Downloading the source of vLLM {version}")
        tree.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=tree.parent) as scratch:
            unpacked = _download(version, Path(scratch, "source"))
            with suppress(OSError):  # Another run got there first.
                unpacked.rename(tree)
    return tree


def wheel_files(version: str, paths: Collection[str]) -> dict[str, bytes | None]:
    """Read a few files of the release's wheel, without downloading the rest."""
    try:
        found = _finder(only_binary={":all:"}).find_best_match(f"vllm=={version}").best
        if found is None:
            raise LookupError("the index has none")
        link = found.link
        source = (
            ZipFile(link.file_path) if link.is_file else RemoteZip(link.url, timeout=60)
        )
        with source as wheel:
            names = set(wheel.namelist())
            return {path: wheel.read(path) if path in names else None for path in paths}
    except Exception as error:  # Both libraries pass on their HTTP clients' types.
        raise OverlayError(f"cannot read a wheel of vLLM {version} ({error})") from None


def _finder(**kinds: set[str]) -> Any:
    # Not `pip download`, which runs setup.py and so installs torch.
    from unearth import PackageFinder

    index = os.environ.get("PIP_INDEX_URL", "").split()
    return PackageFinder(index_urls=index, ignore_compatibility=True, **kinds)


def _download(version: str, directory: Path) -> Path:
    finder = _finder(no_binary={":all:"})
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
