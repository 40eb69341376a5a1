# SPDX-License-Identifier: Apache-2.0
"""One module for each fast path, which declares it and its variables as `PATH`."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from vllm.overlay.device import OTHER_GPUS
from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import Variable


@functools.cache
def declarations() -> list[ModuleType]:
    found = pkgutil.iter_modules(__path__, f"{__name__}.")
    return [importlib.import_module(module.name) for module in found]


def fast_paths() -> list[FastPath]:
    return [module.PATH for module in declarations()]


def all_variables() -> list[Variable]:
    return [OTHER_GPUS, *(each for path in fast_paths() for each in path.variables)]


@contextmanager
def uncounted() -> Iterator[None]:
    """For a trial, whose calls do not show that the engine takes a fast path."""
    before = [(path.calls, path.calls.copy()) for path in fast_paths()]
    try:
        yield
    finally:
        for calls, counts in before:
            calls.clear()
            calls.update(counts)
