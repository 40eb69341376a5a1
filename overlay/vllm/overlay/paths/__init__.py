# SPDX-License-Identifier: Apache-2.0
"""One module for each fast path, which declares it and its variables as `PATH`."""

import functools
import importlib
import pkgutil
from types import ModuleType

from vllm.overlay.fast_path import FastPath
from vllm.overlay.variables import Variable


@functools.cache
def declarations() -> list[ModuleType]:
    found = pkgutil.iter_modules(__path__, f"{__name__}.")
    return [importlib.import_module(module.name) for module in found]


def fast_paths() -> list[FastPath]:
    return [module.PATH for module in declarations()]


def all_variables() -> list[Variable]:
    return [variable for path in fast_paths() for variable in path.variables]
