# SPDX-License-Identifier: Apache-2.0
"""Which files of vLLM's repository a patch may change, and how diffs name them."""

import re
from collections.abc import Callable

from vllm_overlay.core.errors import OverlayError

# A running vLLM reads none of these.
_NOT_INSTALLED = re.compile(
    r"(tests|docs|examples|benchmarks|recipes|tools|docker|requirements|\.\w[\w-]*)/.+"
    r"|[^/]+\.md|\.\w[^/]*|mkdocs\.yaml|pyproject\.toml"
)
_COMPILED = re.compile(r"(csrc|rust|cmake)/.+|CMakeLists\.txt|setup\.py")
_PAIR = re.compile(r'^--- "?([^/\n]*)/.*\n\+\+\+ "?([^/\n]+)/', re.MULTILINE)
# Git's own, also with `diff.mnemonicPrefix`, and the current directory.
_PREFIXES = {*"abciow", "."}
# Turns a name in a diff into a path in the repository.
Naming = Callable[[str], str]
_SITE = re.compile(r"(.*/)?(site|dist)-packages/")


def is_left_out(path: str) -> bool:
    return bool(_NOT_INSTALLED.fullmatch(path)) and ".." not in path.split("/")


def check_path(path: str, edited: bool = False) -> None:
    """New files go in the package. With `edited`, an edit may also be to its build."""
    top, *rest = path.split("/")
    if edited and path == "setup.py":
        return
    allowed = top == "vllm" or (edited and top == "cmake")
    if (
        allowed
        and rest
        and not {"", ".", "..", ".git"} & set(rest)
        and "\0" not in path
    ):
        return
    why = ", in compiled code that needs a rebuild" if _COMPILED.fullmatch(path) else ""
    raise OverlayError(f"the path {path!r} is outside the vllm package{why}")


def in_repository(name: str, nested: bool) -> str:
    """The path that a diff means, as `git apply` reads it with -p1 or else -p0.

    `nested` says that the diff was made beside a checkout that is itself named vllm.
    """
    if site := _SITE.match(name):
        return name[site.end() :]
    top, _, rest = name.partition("/")
    is_whole = top == "vllm" and not nested
    if is_whole or not rest or is_left_out(name) or _COMPILED.fullmatch(name):
        return name
    return rest


def is_package_relative(paths: list[str]) -> bool:
    """Whether these, as `in_repository` reads them, were named from inside `vllm/`.

    Both the repository and the package have `benchmarks/`.
    """
    if any(p.startswith("vllm/") or _COMPILED.fullmatch(p) for p in paths):
        return False
    return any(p.startswith("benchmarks/") or not is_left_out(p) for p in paths)


def inside_package(text: str) -> Naming:
    """For a diff that was made in `site-packages/vllm`, with or without prefixes."""
    pairs = (pair for pair in _PAIR.findall(text) if pair[0] not in ("", pair[1]))
    prefixes = _PREFIXES.union(*pairs)

    def naming(name: str) -> str:
        top, _, rest = name.partition("/")
        path = rest if rest and top in prefixes else name
        is_outside = is_left_out(path) and not path.startswith("benchmarks/")
        return path if is_outside or not top else f"vllm/{path}"

    return naming
