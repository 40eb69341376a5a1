# SPDX-License-Identifier: Apache-2.0
"""Load a module as it is installed, beside the patched one of the same name."""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from unittest import mock

from vllm_overlay.core.install import Install


@functools.cache
def stock_module(name: str) -> ModuleType:
    importlib.import_module(name)  # It alone registers the operators.
    path = Install.find().package.parent / f"{name.replace('.', '/')}.py"
    spec = importlib.util.spec_from_file_location(f"{name}_stock", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with mock.patch("vllm.utils.torch_utils.direct_register_custom_op"):
        spec.loader.exec_module(module)
    return module
