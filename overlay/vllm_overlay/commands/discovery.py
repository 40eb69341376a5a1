# SPDX-License-Identifier: Apache-2.0
"""Find what each patch's suite offers. `vllm_overlay.suites` lists the conventions."""

import importlib
import os
import pkgutil
from importlib.util import find_spec
from types import ModuleType

from vllm_overlay import suites

_AMPERE = 80


def module_of(patch: str, part: str) -> ModuleType | None:
    """Import the patch's `check`, `cli` or `figures`, if it has that module."""
    suite = patch.replace("-", "_")
    name = f"{suites.__name__}.{suite}.{part}"
    return (
        importlib.import_module(name)
        if suite in _suites() and find_spec(name)
        else None
    )


def checks_on(patch: str, capability: int) -> bool:
    """Whether the patch's check runs on a GPU of this compute capability."""
    if (suite := patch.replace("-", "_")) not in _suites():
        return False
    package = importlib.import_module(f"{suites.__name__}.{suite}")
    return capability in getattr(package, "CHECKS_ON", ()) or (
        capability >= _AMPERE
        and getattr(package, "SERVES_OTHER_GPUS", False)
        and os.environ.get("VLLM_OVERLAY_OTHER_GPUS", "").strip() == "1"
    )


def modules(part: str) -> list[ModuleType]:
    """That module of every suite that has one."""
    return list(filter(None, (module_of(suite, part) for suite in _suites())))


def _suites() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(suites.__path__) if each.ispkg]
