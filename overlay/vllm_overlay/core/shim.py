# SPDX-License-Identifier: Apache-2.0
"""What `import vllm` runs when the overlay is on PYTHONPATH."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from vllm_overlay.core import cache, children
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.install import Install
from vllm_overlay.core.settings import Settings, hide_from_stock_vllm, overlay_above

if TYPE_CHECKING:
    from vllm_overlay.core.merge import Merge

_VARIABLES = "overlay_envs.py"


def activate(namespace: dict[str, Any]) -> None:
    """Turn the shim's module, given as its globals, into the real `vllm` package."""
    try:
        package = _prepare(overlay_above(Path(namespace["__file__"]).parent))
    except (OverlayError, OSError) as error:
        print(f"vllm-overlay: error: {error}", file=sys.stderr)
        # Callers that guard `import vllm` would swallow an ordinary exception.
        raise SystemExit(1) from None

    origin = str(package / "__init__.py")
    loader = SourceFileLoader("vllm", origin)
    # The import system tracks this spec object to make other threads wait.
    spec = namespace["__spec__"]
    spec.origin, spec.loader, spec.cached = origin, loader, cache_from_source(origin)
    spec.submodule_search_locations = [str(package)]
    namespace.update(
        __file__=origin,
        __loader__=loader,
        __cached__=spec.cached,
        __path__=spec.submodule_search_locations,
    )
    loader.exec_module(sys.modules["vllm"])
    # vLLM may read its variables much later. A typo in ours should stop it now.
    if (package / _VARIABLES).exists():
        importlib.import_module("vllm.overlay_envs")


@functools.cache
def _prepare(overlay: Path) -> Path:
    """Return the directory of the package that this process runs."""
    settings, install = Settings.from_environment(), Install.find()
    stamp = children.stamp(overlay, install.package, settings)
    inherited = children.parents_tree(stamp)
    if inherited and cache.hold(inherited[1]):
        children.pass_on(overlay, settings)
        summary, package = inherited[0], inherited[1] / "vllm"
    else:
        summary, package = _merge(overlay, install, settings, stamp)
    if not (package / _VARIABLES).exists():
        hide_from_stock_vllm()

    if os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper() in ("DEBUG", "INFO"):
        announce = functools.partial(_announce, summary)
        announce()
        os.register_at_fork(after_in_child=announce)
    return package


def _merge(
    overlay: Path, install: Install, settings: Settings, stamp: str
) -> tuple[str, Path]:
    """What the first process of a launch does. Its children need not import this."""
    from vllm_overlay.core.merge import merge
    from vllm_overlay.core.series import Series

    merged = merge(Series(overlay), install, settings)
    if settings.required and "all" not in settings.disabled:
        _require(merged, settings.required)
    children.inherit_and_pass_on(Series(overlay), settings, merged)
    for patch in merged.patches:
        if patch.name in merged.left_out():
            _announce(f"warning: running without {patch.name}: {patch.reason}")
    if merged.digest is None:
        return _summary(merged), install.package
    tree = cache.acquire(merged, settings.cache)
    children.share_tree(stamp, _summary(merged), tree)
    return _summary(merged), tree / "vllm"


def _require(merged: Merge, names: tuple[str, ...]) -> None:
    """The patch `readiness` later checks that their fast paths run too."""
    patches = {patch.name: patch for patch in merged.patches}
    for name in (*names, "readiness"):
        if (patch := patches.get(name)) is None:
            raise OverlayError(
                f"VLLM_OVERLAY_REQUIRE needs {name}, which is not a patch. Choose from "
                f"{', '.join(patches)}."
            )
        if patch.state not in ("applied", "upstream"):
            raise OverlayError(
                f"VLLM_OVERLAY_REQUIRE needs {name}, which is {patch.state} "
                f"({patch.reason}). Change that, or the variable."
            )


def _summary(merged: Merge) -> str:
    from vllm_overlay.core.merge import State

    groups = (
        f"{state}: {', '.join(names)}"
        for state in get_args(State)
        if (names := merged.names(state))
    )
    running = f"digest {merged.digest}" if merged.digest else "as installed"
    return "; ".join([f"vLLM {merged.vllm_version} {running}", *groups])


def _announce(summary: str) -> None:
    # vLLM configures its logging later, and never in some helper processes. A bare
    # write also takes no lock that a fork could have left held.
    with suppress(OSError):
        os.write(
            2,
            f"vllm-overlay (pid {os.getpid()}): {summary}\n".encode(
                errors="backslashreplace"
            ),
        )
