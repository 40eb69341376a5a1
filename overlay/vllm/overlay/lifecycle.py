# SPDX-License-Identifier: Apache-2.0
"""The worker's calls as it starts, which each fast path may register for."""

import importlib
from typing import TYPE_CHECKING

from vllm.overlay.fast_path import Stage
from vllm.overlay.paths import fast_paths

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


def prepare_fast_paths(worker: "Worker", stage: Stage) -> None:
    """All ranks call this, and in one order, so a fast path may use collectives."""
    for name in filter(None, (path.prepare.get(stage) for path in fast_paths())):
        module, _, function = name.rpartition(".")
        try:
            found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if f"{module}.".startswith(f"{error.name}."):
                continue  # A patch that is left out has only its declaration.
            raise
        getattr(found, function)(worker)
