# SPDX-License-Identifier: Apache-2.0
"""Find what each patch's suite offers. `vllm_overlay.suites` lists the conventions."""

import importlib
import pkgutil
from importlib.util import find_spec
from types import ModuleType

from vllm_overlay import suites


def module_of(patch: str, part: str) -> ModuleType | None:
    """Import the patch's `check`, `cli` or `figures`, if it has that module."""
    suite = patch.replace("-", "_")
    name = f"{suites.__name__}.{suite}.{part}"
    return (
        importlib.import_module(name)
        if suite in _suites() and find_spec(name)
        else None
    )


def checks_on(patch: str) -> tuple[int, ...]:
    """The compute capabilities at which the patch's check runs on the GPU."""
    if (suite := patch.replace("-", "_")) not in _suites():
        return ()
    package = importlib.import_module(f"{suites.__name__}.{suite}")
    return getattr(package, "CHECKS_ON", ())


def modules(part: str) -> list[ModuleType]:
    """That module of every suite that has one."""
    return list(filter(None, (module_of(suite, part) for suite in _suites())))


def _suites() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(suites.__path__) if each.ispkg]
