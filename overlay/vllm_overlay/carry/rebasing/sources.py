# SPDX-License-Identifier: Apache-2.0
"""Turn a tag, a checkout or a released version into a commit to rebase with."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from vllm_overlay.carry.rebasing.downloads import unpacked_release
from vllm_overlay.carry.repository.checkout import Repository, open_checkout
from vllm_overlay.carry.repository.git import Git, GitError, Header
from vllm_overlay.carry.repository.scratch import ScratchRepository
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.install import Install

_PATCHED = ("vllm", "cmake", "setup.py")
# A file that the first patch ships.
_HOOKS = "vllm/overlay_envs.py"
# What building vLLM leaves in its source tree.
_BUILT = (":(exclude,glob)**/__pycache__/**", ":(exclude,glob)**/*.so")


@dataclass(frozen=True)
class Source:
    label: str
    # None for a checkout that is not at a release.
    version: str | None
    # Either a revision of the git repository at `location`, or a plain directory.
    location: str
    revision: str | None = None


def parse_version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def remote_tags(upstream: str) -> list[str]:
    return _remote_names(upstream, "tags")


def _remote_names(upstream: str, kind: str) -> list[str]:
    try:
        lines = Git(Path.cwd()).text("ls-remote", f"--{kind}", "--refs", "--", upstream)
    except GitError as error:
        raise OverlayError(
            f"cannot list vLLM's {kind} ({error}). Check the network, give another "
            "--upstream, or name a released version or a checkout."
        ) from None
    return re.findall(rf"\trefs/{kind}/(.*)", lines)


def find_source(text: str, upstream: str) -> Source:
    """A number is a release. Anything else is a directory, a tag or a branch."""
    text = text.strip()
    if text[:1].isdigit() and (version := parse_version(text)):
        return _release(str(version))
    if Path(text).is_dir() or text.startswith((".", "/", "~")):
        return _checkout(Path(text).expanduser())
    return find_remote(text, upstream)


def find_remote(name: str, upstream: str) -> Source:
    location = str(Path(upstream).resolve()) if Path(upstream).is_dir() else upstream
    if name in remote_tags(upstream):
        version = parse_version(name)
        return Source(name, version and str(version), location, f"refs/tags/{name}")
    if (branch := name.removeprefix("refs/heads/")) in _remote_names(upstream, "heads"):
        return Source(branch, None, location, f"refs/heads/{branch}")
    raise OverlayError(
        f"{name!r} is not a directory, and not a tag of {upstream} or a branch. Give "
        "a tag (v0.35.0), main, a checkout or a released version (0.35.0)."
    )


def find_base(version: str, target: Source) -> Source:
    """The base's tag in the target's own repository, or else its release."""
    if target.revision and f"v{version}" in remote_tags(target.location):
        return Source(version, version, target.location, f"refs/tags/v{version}")
    return _release(version)


def import_source(scratch: ScratchRepository, source: Source) -> str:
    """Return a parentless commit that holds the source's package and build files."""
    if source.revision:
        # With the user's configuration, for its proxies and credentials.
        fetch = ("fetch", "--quiet", "--depth=1", "--no-tags", "--")
        Git(scratch.root).run(*fetch, source.location, source.revision)
        if scratch.resolve("FETCH_HEAD:vllm") is None:
            raise OverlayError(f"{source.label} has no vllm package. Check --upstream.")
        tree = scratch.text(
            "mktree", stdin=scratch.run("ls-tree", "FETCH_HEAD", *_PATCHED)
        )
    else:
        index = str(scratch.root / ".git/import-index")
        directory = ScratchRepository(Path(source.location))
        where = (f"--git-dir={scratch.root / '.git'}", "--work-tree=.")
        scratch.run("read-tree", "--empty", GIT_INDEX_FILE=index)
        tops = (top for top in _PATCHED if (directory.root / top).exists())
        directory.run(
            *where, "add", "--force", "--", *tops, *_BUILT, GIT_INDEX_FILE=index
        )
        tree = scratch.text("write-tree", GIT_INDEX_FILE=index)
    return scratch.commit_tree(tree, None, Header(f"vLLM {source.label}"))


def _release(version: str) -> Source:
    return Source(version, version, str(unpacked_release(version)))


def _checkout(path: Path) -> Source:
    checkout = open_checkout(path)
    root = str(checkout.root)
    # A rebase would take the patches for upstream's own, and drop them.
    unrecorded = not isinstance(checkout, Repository) and checkout.read(_HOOKS)
    if checkout.applied() or unrecorded:
        raise OverlayError(
            f"{root} has the overlay's patches applied. Give a checkout without them, "
            "or take them out with scripts/apply.sh --reverse."
        )
    generated = parse_version(Install(checkout.root / "vllm").version())
    if not isinstance(checkout, Repository):
        return Source(root, generated and generated.public, root)
    if checkout.uncommitted():
        print(f"Using HEAD of {root}, without its uncommitted work.", file=sys.stderr)
    tags = checkout.git.text("tag", "--points-at", "HEAD").splitlines()
    versions = [version for version in map(parse_version, tags) if version]
    # An ignored _version.py is from the last build, which may be of another commit.
    tracked = generated if checkout.read("vllm/_version.py") else None
    version = max(versions, default=tracked)
    return Source(root, version and version.public, root, "HEAD")
